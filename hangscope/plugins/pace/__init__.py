"""Who slows a job that advances, from the ranks' times and profiles."""
