"""Names the rank and line that hang a distributed Python job."""

__version__ = "0.1.0"

__all__ = ["__version__"]
