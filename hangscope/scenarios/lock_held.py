"""A thread sleeps for an hour with a lock that the main thread needs."""

import threading
import time

cache_lock = threading.Lock()


def refresh() -> None:
    with cache_lock:
        time.sleep(3600)


if __name__ == "__main__":
    threading.Thread(target=refresh, name="refresher", daemon=True).start()
    time.sleep(0.1)
    print("the job is ready", flush=True)
    with cache_lock:
        print("read the cache")
