"""The programs of a batch job: `python -m worker.slurm batch|srun|scontrol ...`."""

import importlib
import sys

from gpufleet.errors import UserError

program, *arguments = sys.argv[1:]
try:
    sys.exit(importlib.import_module(f"worker.slurm.{program}").main(arguments))
except (UserError, OSError, EOFError) as error:
    sys.exit(f"{program}: error: {str(error) or 'it has lost contact with a node of the job'}")
