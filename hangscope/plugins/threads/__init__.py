"""Python's threads, with their locks, queues, events and futures, and the GIL."""
