"""One queue and a live dashboard for a lab's mixed GPU machines.

What is named here, `gpufleet.schemas` and `gpufleet.train` are the public Python interface. All else in this
distribution is internal.
"""

from typing import TYPE_CHECKING, Any

from gpufleet.errors import UserError
from gpufleet.injob import report

if TYPE_CHECKING:
    from gpufleet.client import Client

__version__ = "0.2.0"
__all__ = ["Client", "UserError", "__version__", "report"]


def __getattr__(name: str) -> Any:
    """Load `Client` on first use, so that `report` works in an environment without its libraries."""
    if name != "Client":
        raise AttributeError(f"module 'gpufleet' has no attribute {name!r}")
    from gpufleet.client import Client

    return Client
