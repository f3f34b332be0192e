"""The program raises, and a thread that it never stops keeps the process alive."""

import queue
import threading


def write_logs(lines: "queue.Queue[str]") -> None:
    while line := lines.get():
        print(line)


if __name__ == "__main__":
    threading.Thread(target=write_logs, args=(queue.Queue(),), name="logger").start()
    print("the job is ready", flush=True)
    raise ValueError("the loss is NaN")
