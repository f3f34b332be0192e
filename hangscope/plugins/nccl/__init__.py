"""NCCL's own warnings, log of calls and RAS service."""
