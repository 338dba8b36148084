"""Runs the command line as `python -m gpufleet`."""

from gpufleet.cli.main import main

main()
