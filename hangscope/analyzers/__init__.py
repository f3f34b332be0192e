"""The engine: pure functions over nodes and their waits. Only plug-ins name libraries."""
