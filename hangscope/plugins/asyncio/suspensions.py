"""The waits of other schedulers' tasks that stand for no system call of a thread's."""

SERVING = "accept"
JOINING = "join"  # some other tasks; which ones is not read
UNREAD = "suspended"
