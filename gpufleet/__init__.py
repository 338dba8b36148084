"""One queue and a live dashboard for a lab's mixed GPU machines.

`report` and `gpufleet.train` are the public Python interface. All else in this distribution is internal.
"""

from gpufleet.injob import report

__version__ = "0.1.0"
__all__ = ["__version__", "report"]
