"""pytest, and xdist's workers."""
