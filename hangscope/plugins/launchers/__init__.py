"""What starts a job, and reports on its end."""
