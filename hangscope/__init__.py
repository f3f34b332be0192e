"""Names the rank and line that hang a distributed Python job."""

from hangscope.api import allow, heartbeat, watch
from hangscope.version import __version__

__all__ = ["__version__", "allow", "heartbeat", "watch"]
