"""How `attach` grows with the threads of one process, for several shapes of program."""

from __future__ import annotations

import os
import sys
import tempfile
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[1] / "tests"))

from harness import PYTHON, READY, Job

SIZES = (200, 2000)
PRELUDE = f"""{READY}
import concurrent.futures as futures, http.server, queue, socket, threading
threading.stack_size(256 << 10)
count, gate, work = int(sys.argv[1]), threading.Lock(), queue.Queue()
def start(target):
    threads = [threading.Thread(target=target, daemon=True) for _ in range(count)]
    return [thread.start() or thread for thread in threads]
def deadlock():
    ready()
    with gate:
        with gate:
            pass
def serve(handle):
    class Handler(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            handle()
    server = http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler)
    server.socket.listen(count)
    clients = [socket.create_connection(server.server_address) for _ in range(count)]
    for client in clients:
        client.sendall(b"GET / HTTP/1.0\\r\\n\\r\\n")
        server.handle_request()
    ready()
    server.serve_forever()
"""
SHAPES = {
    "idle at one queue, beside a deadlock": "start(lambda: work.get()); deadlock()",
    "each at its own event": "start(lambda: threading.Event().wait()); ready(); work.get()",
    "all want one lock": """
        def take():
            with gate:
                pass
        with gate:
            threads = start(take); ready()
            threads[0].join()
    """,
    "each awaits a future of a full pool": """
        pool = futures.ThreadPoolExecutor(count)
        def task():
            work.get()
        threads = start(lambda: pool.submit(task).result()); ready()
        threads[0].join()
    """,
    "all poll a flag": """
        done = False
        def poll():
            while not done:
                time.sleep(1)
        threads = start(poll); ready()
        threads[0].join()
    """,
    "requests that want one lock": """
        def handle():
            with gate:
                work.get()
        serve(handle)
    """,
    "requests that wait at one queue": "serve(lambda: work.get())",
}


def cpu_seconds(program: str, size: int, folder: Path) -> float:
    job = Job(folder).write(program, PRELUDE)
    try:
        job.start(
            ["sh", "-c", f"ulimit -n $(ulimit -Hn); exec {PYTHON} train.py {size}"]
        ).wait_ready(1)
        before = sum(os.times()[2:4])
        job.diagnose("--duration", 2)
        return sum(os.times()[2:4]) - before
    finally:
        job.end()


def main() -> None:
    print(f"{'':42}{SIZES[0]:>8}{SIZES[1]:>8}   ratio")
    for name, program in SHAPES.items():
        with tempfile.TemporaryDirectory() as scratch:
            few, many = (cpu_seconds(program, size, Path(scratch, str(size))) for size in SIZES)
        print(f"{name:42}{few:7.2f}s{many:7.2f}s{many / few:8.1f}", flush=True)


if __name__ == "__main__":
    main()
