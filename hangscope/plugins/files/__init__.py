"""File locks, file systems and terminals."""
