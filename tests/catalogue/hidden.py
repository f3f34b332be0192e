"""Hangs beside something that looks alive: a server, a heartbeat, a thread at work."""

from catalogue.case import NO_CAUSE, PRELUDE, Case

_HELPERS = """\
import asyncio, hashlib, socket, http.server, concurrent.futures as futures
def start(target, *arguments):
    (thread := Thread(target=target, args=arguments, daemon=True)).start()
    return thread
def measure():
    for sample in range(10**9):
        hashlib.sha256(bytes(1 << 16)).digest(); time.sleep(0.01)
def serve(handler=http.server.BaseHTTPRequestHandler):
    server = http.server.ThreadingHTTPServer(("127.0.0.1", 0), handler)
    start(server.serve_forever)
    return server.server_address
ready()
"""


def hidden(name, code, program, **options):
    return Case(name, code, program, prelude=PRELUDE + _HELPERS, **options)


CASES = [
    hidden(
        "a handler that deadlocks in an idle server",
        "lock-deadlock",
        """
        lock = Lock()
        class Handler(http.server.BaseHTTPRequestHandler):
            def do_GET(self):
                with lock:
                    with lock:  # culprit
                        pass
        client = socket.create_connection(serve(Handler))
        client.send(b"GET / HTTP/1.0\\r\\n\\r\\n")
        Event().wait()
        """,
    ),
    hidden(
        "a join of a stuck thread, beside a server",
        "filesystem-wait",
        """
        def load():
            os.mkfifo("shards"); open("shards")  # culprit
        serve()
        start(load).join()
        """,
    ),
    hidden(
        "a consumer that died, beside metrics",
        "worker-lost",
        """
        batches = queue.Queue(1)
        start(measure)
        consumer = start(lambda: 1 / batches.get())
        for number in range(9):
            batches.put(number)  # culprit
        """,
    ),
    hidden(
        "a barrier whose party died, beside metrics",
        "worker-lost",
        """
        barrier = threading.Barrier(2)
        start(measure)
        party = start(lambda: (1 / 0, barrier.wait()))
        barrier.wait()  # culprit
        """,
    ),
    hidden(
        "a semaphore whose releaser died",
        "worker-lost",
        """
        slots = threading.Semaphore(0)
        worker = start(lambda: (1 / 0, slots.release()))
        slots.acquire()  # culprit
        """,
    ),
    hidden(
        "a semaphore that errors have used up",
        "lock-held",
        """
        slots = threading.Semaphore(2)
        def fetch():
            slots.acquire()  # culprit
            raise OSError
        start(measure)
        for _ in range(3):
            try:
                fetch()
            except OSError:
                pass
        """,
    ),
    hidden(
        "a flag whose setter died",
        "worker-lost",
        """
        class Loader:
            is_done = False
            def load(self):
                1 / 0
                self.is_done = True
        loader = Loader()
        thread = start(loader.load)
        while not loader.is_done:
            time.sleep(0.05)  # culprit
        """,
        status="inconclusive",
    ),
    hidden(
        "an event of a child that died, beside metrics",
        "worker-lost",
        """
        loaded = mp.Event()
        child = mp.Process(target=lambda: (1 / 0, loaded.set()))
        child.start(); start(measure)
        loaded.wait()  # culprit
        """,
    ),
    hidden(
        "a notification that came too early",
        "worker-lost",
        """
        changed = threading.Condition()
        def finish():
            with changed:
                changed.notify()
        (finisher := start(finish)).join(); start(measure)
        with changed:
            changed.wait()  # culprit
        """,
    ),
    hidden(
        "a pool's queue that one worker never ends",
        "lock-deadlock",
        """
        tasks = queue.Queue()
        def consume():
            while tasks.get() is not None:  # culprit
                pass
        workers = [start(consume) for _ in range(2)]
        start(measure); tasks.put(None)
        for worker in workers:
            worker.join()  # culprit
        """,
    ),
    hidden(
        "a coroutine awaited on its own loop",
        NO_CAUSE,
        """
        async def main():
            loop = asyncio.get_running_loop()
            asyncio.run_coroutine_threadsafe(asyncio.sleep(0), loop).result()  # culprit
        asyncio.run(main())
        """,
    ),
    hidden(
        "parent and child that both receive",
        "lock-deadlock",
        """
        ours, theirs = mp.Pipe()
        def answer():
            theirs.recv()  # culprit
        mp.Process(target=answer).start(); start(measure)
        ours.recv()  # culprit
        """,
    ),
    hidden(
        "a stuck worker beside a busy one",
        "lock-deadlock",
        """
        def stuck():
            with (lock := Lock()):
                with lock:  # culprit
                    pass
        mp.Process(target=measure).start()
        (worker := mp.Process(target=stuck)).start()
        worker.join()
        """,
    ),
    hidden(
        "a queue whose producer is stuck, beside a busy child",
        "filesystem-wait",
        """
        results = mp.Queue()
        def produce():
            os.mkfifo("shards"); results.put(open("shards"))  # culprit
        mp.Process(target=measure).start()
        mp.Process(target=produce).start()
        results.get()
        """,
    ),
    hidden(
        "a poll of a stuck child, with a progress line",
        "terminal-wait",
        """
        open("ask.py", "w").write("input('overwrite? ')")
        child = subprocess.Popen([sys.executable, "ask.py"], stdin=subprocess.PIPE)
        waited = 0
        while child.poll() is None:
            print("waiting", waited); waited += 1; time.sleep(0.1)
        """,
    ),
    hidden(
        "a timed get in a loop, whose producer is stuck",
        "filesystem-wait",
        """
        results = queue.Queue()
        def produce():
            os.mkfifo("shards"); results.put(open("shards"))  # culprit
        start(produce); start(measure)
        while True:
            try:
                results.get(timeout=0.2)
                break
            except queue.Empty:
                continue
        """,
    ),
    hidden(
        "futures of which one is stuck",
        "filesystem-wait",
        """
        def load(shard):
            if shard == 2:
                os.mkfifo("shards"); open("shards")  # culprit
        other = futures.ThreadPoolExecutor(1); other.submit(measure)
        pool = futures.ThreadPoolExecutor(2)
        for done in futures.as_completed([pool.submit(load, shard) for shard in range(4)]):
            pass
        """,
    ),
    hidden(
        "a task that is put back for ever",
        NO_CAUSE,
        """
        tasks = queue.Queue(); tasks.put(64)
        def schedule(free=32):
            while True:
                size = tasks.get()
                if size > free:
                    tasks.put(size)
                tasks.task_done()
        start(schedule)
        tasks.join()
        """,
    ),
    hidden(
        "a pipe that a sleeping grandchild keeps open",
        "pipe-held-open",
        """
        subprocess.run("sleep 100000 & echo started", shell=True, capture_output=True)  # culprit
        """,
    ),
    hidden(
        "a lock that a heartbeat keeps",
        "lock-held",
        """
        lock = Lock()
        def hold():
            with lock:
                while True:
                    print("alive"); time.sleep(0.1)  # culprit
        start(hold); start(measure); time.sleep(0.1)
        with lock:
            pass
        """,
    ),
]
