"""What enters the job. This folder goes on its PYTHONPATH, so it must hold nothing else."""
