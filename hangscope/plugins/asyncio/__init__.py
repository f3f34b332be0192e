"""asyncio's tasks and event loops, uvloop's too. A task is recorded as a thread is."""
