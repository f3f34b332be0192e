"""A data file turns out to be a FIFO that nothing writes to."""

import os

if __name__ == "__main__":
    os.mkfifo("samples.jsonl")
    print("the job is ready", flush=True)
    with open("samples.jsonl") as samples:
        print(samples.readline())
