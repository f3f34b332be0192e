"""The start of a TPU slice, and the lock on its chips."""
