"""A parent waits for a child to end, and does not read the output that the child must write."""

import subprocess
import sys

if __name__ == "__main__":
    command = [sys.executable, "-c", "print('x' * 10**6)"]
    child = subprocess.Popen(command, stdout=subprocess.PIPE)
    print("the job is ready", flush=True)
    child.wait()
