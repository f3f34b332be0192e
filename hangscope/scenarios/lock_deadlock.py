"""Two threads take the same two locks in opposite orders."""

import threading
import time

weights_lock, metrics_lock = threading.Lock(), threading.Lock()


def update() -> None:
    with weights_lock:
        time.sleep(0.1)
        with metrics_lock:
            print("updated")


def report() -> None:
    with metrics_lock:
        time.sleep(0.1)
        with weights_lock:
            print("reported")


if __name__ == "__main__":
    threading.Thread(target=report, name="reporter").start()
    print("the job is ready", flush=True)
    update()
