"""Run pytest with these arguments on a PostgreSQL of its own: python -m tests.support.on_postgresql ..."""

import os
import subprocess
import sys

from tests.support import services

if __name__ == "__main__":
    with services.postgresql("-c", "fsync=off") as database:
        env = os.environ | {"GPUFLEET_DATABASE_URL": database.url}
        sys.exit(subprocess.call([sys.executable, "-m", "pytest", *sys.argv[1:]], env=env))
