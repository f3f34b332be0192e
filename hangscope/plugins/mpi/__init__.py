"""mpi4py, which leaves no frame of its own."""
