"""A worker is killed before it sends the result for which its parent waits."""

import multiprocessing
import signal


def preprocess(results: "multiprocessing.Queue[int]") -> None:
    signal.raise_signal(signal.SIGKILL)  # as the kernel does when memory runs out
    results.put(1)


if __name__ == "__main__":
    context = multiprocessing.get_context("fork")
    queue: "multiprocessing.Queue[int]" = context.Queue()
    context.Process(target=preprocess, args=(queue,)).start()
    print("the job is ready", flush=True)
    print(queue.get())
