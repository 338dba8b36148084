"""The entry point of `python -m scheduler.sim`."""

import sys

from .cli import main

sys.exit(main(sys.argv[1:]))
