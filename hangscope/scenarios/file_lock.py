"""A killed run left its lock file behind, and this one waits for it to go."""

import os
import time

LOCK = "build.lock"

if __name__ == "__main__":
    open(LOCK, "w").close()  # what the earlier run left
    print("the job is ready", flush=True)
    while os.path.exists(LOCK):
        time.sleep(0.1)
