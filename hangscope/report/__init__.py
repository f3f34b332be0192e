"""Showing a Diagnosis, to people and to programs."""
