"""A thread blocks in native code without releasing the GIL."""

import ctypes
import threading
import time


def wait_for_driver() -> None:
    time.sleep(0.2)
    ctypes.PyDLL(None).pause()


if __name__ == "__main__":
    threading.Thread(target=wait_for_driver, name="driver", daemon=True).start()
    print("the job is ready", flush=True)
    for _ in range(100_000):
        time.sleep(0.05)
