"""NVIDIA GPUs: their faults, their activity, and which task sees which."""
