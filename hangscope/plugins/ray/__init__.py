"""Ray's drivers, tasks and actors."""
