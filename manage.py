#!/usr/bin/env python
"""Django's management commands, on the home in GPUFLEET_HOME (by default, that of `gpufleet up`)."""

import os
import sys

if __name__ == "__main__":
    os.environ.setdefault("DJANGO_SETTINGS_MODULE", "fleet.settings")
    from django.core.management import execute_from_command_line

    execute_from_command_line(sys.argv)
