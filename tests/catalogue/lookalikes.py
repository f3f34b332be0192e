"""Healthy programs that look like hangs for a while, and then end by themselves."""

from catalogue.case import PRELUDE, Case

SECONDS = 14
_HELPERS = f"""\
SECONDS = {SECONDS}
import asyncio, hashlib, socket, concurrent.futures as futures
def work(seconds=SECONDS):
    for _ in iter(lambda end=time.time() + seconds: time.time() < end, False):
        hashlib.sha256(bytes(1 << 16)).digest(); time.sleep(0.002)
ready()
"""

_PROGRAMS = {
    "a queue that a timer fills": """
        results = queue.Queue()
        threading.Timer(SECONDS, results.put, ["done"]).start()
        results.get()
    """,
    "an event that an alarm sets": """
        done = Event()
        signal.signal(signal.SIGALRM, lambda *_: done.set())
        signal.alarm(SECONDS)
        done.wait()
    """,
    "an event that a future's callback sets": """
        done = Event()
        pool = futures.ThreadPoolExecutor(1)
        pool.submit(work).add_done_callback(lambda _: done.set())
        done.wait()
    """,
    "a queue that a pool's callback fills": """
        results = queue.Queue()
        with mp.Pool(1) as pool:
            pool.apply_async(work, callback=results.put)
            results.get()
    """,
    "an event that another thread's event loop sets": """
        done, loop = Event(), asyncio.new_event_loop()
        Thread(target=loop.run_forever, daemon=True).start()
        loop.call_soon_threadsafe(loop.call_later, SECONDS, done.set)
        done.wait()
    """,
    "a coroutine on another thread": """
        loop = asyncio.new_event_loop()
        Thread(target=loop.run_forever, daemon=True).start()
        asyncio.run_coroutine_threadsafe(asyncio.sleep(SECONDS), loop).result()
    """,
    "an event loop that awaits an executor": """
        asyncio.run(asyncio.to_thread(work))
    """,
    "an event loop that awaits a child": """
        async def main():
            child = await asyncio.create_subprocess_exec("sleep", str(SECONDS))
            await child.wait()
        asyncio.run(main())
    """,
    "a barrier with one slow party": """
        barrier = threading.Barrier(3)
        Thread(target=barrier.wait).start()
        Thread(target=lambda: (work(), barrier.wait())).start()
        barrier.wait()
    """,
    "a barrier between processes": """
        barrier = mp.Barrier(2)
        mp.Process(target=lambda: (work(), barrier.wait())).start()
        barrier.wait()
    """,
    "a manager's queue": """
        with mp.Manager() as manager:
            results = manager.Queue()
            mp.Process(target=lambda: (work(), results.put(1))).start()
            results.get()
    """,
    "a shared value that a child sets": """
        flag = mp.Value("i", 0)
        def prepare():
            work()
            flag.value = 1
        mp.Process(target=prepare).start()
        while not flag.value:
            time.sleep(0.1)
    """,
    "a file that a detached program writes": """
        os.system(f"(sleep {SECONDS}; touch prepared) >/dev/null 2>&1 &")
        while not os.path.exists("prepared"):
            time.sleep(0.2)
    """,
    "a FIFO that a child opens late": """
        os.mkfifo("shards")
        subprocess.Popen(f"sleep {SECONDS}; echo done > shards", shell=True)
        open("shards").read()
    """,
    "a server thread that computes its answer": """
        server = socket.create_server(("127.0.0.1", 0))
        def answer():
            client, _ = server.accept()
            work()
            client.send(b"x")
        Thread(target=answer).start()
        socket.create_connection(server.getsockname()).recv(1)
    """,
    "a listener whose client starts late": """
        server = socket.create_server(("127.0.0.1", 0))
        address = server.getsockname()
        mp.Process(target=lambda: (work(), socket.create_connection(address))).start()
        server.accept()
    """,
    "a lock that a slow writer holds": """
        lock = Lock()
        def save():
            with lock:
                work()
        Thread(target=save).start(); time.sleep(0.2)
        with lock:
            pass
    """,
    "two locks with a timeout": """
        first, second = Lock(), Lock()
        def backwards():
            with second:
                time.sleep(0.2)
                if first.acquire(timeout=SECONDS):
                    first.release()
        with first:
            Thread(target=backwards).start(); time.sleep(0.1)
            with second:
                pass
    """,
    "a semaphore that finished tasks refill": """
        slots, pool = threading.BoundedSemaphore(1), futures.ProcessPoolExecutor(1, mp)
        for seconds in (SECONDS, 0):
            slots.acquire()
            pool.submit(work, seconds).add_done_callback(lambda _: slots.release())
        pool.shutdown()
    """,
    "a full queue behind a slow consumer": """
        batches = queue.Queue(1)
        def consume():
            while (seconds := batches.get()) is not None:
                work(seconds)
        Thread(target=consume).start()
        for seconds in (SECONDS, 0, 0, None):
            batches.put(seconds)
    """,
    "a child that reads its input late": """
        child = subprocess.Popen(f"sleep {SECONDS}; wc -c", shell=True, stdin=subprocess.PIPE)
        child.communicate(bytes(1 << 20))
    """,
    "a slow exit handler": """
        import atexit
        uploader = Thread(target=work, daemon=True)
        uploader.start()
        atexit.register(uploader.join)
    """,
    "a listener that a plugin calls": """
        class Bus:
            handlers = {}
            def run(self):
                work()
                for handler in self.handlers["finished"]:
                    handler()
        done = Event()
        Bus.handlers["finished"] = [lambda: done.set()]
        Thread(target=Bus().run).start()
        done.wait()
    """,
    "a scheduler": """
        import sched
        scheduler = sched.scheduler()
        scheduler.enter(SECONDS, 1, print)
        scheduler.run()
    """,
    "retries with a backoff": """
        opens_at, delay = time.time() + SECONDS, 0.5
        def connect():
            if time.time() < opens_at:
                raise ConnectionError
        while True:
            try:
                connect()
                break
            except ConnectionError:
                time.sleep(delay); delay = min(2 * delay, 3)
    """,
    "a search that converges": """
        def is_small(nonce, end=time.time() + SECONDS):
            return hashlib.sha256(bytes(nonce % 999)).digest() and time.time() > end
        nonce = 0
        while not is_small(nonce):
            nonce += 1
    """,
    "a pause until a child's signal": """
        signal.signal(signal.SIGUSR1, lambda *_: None)
        mp.Process(target=lambda: (work(), os.kill(os.getppid(), signal.SIGUSR1))).start()
        signal.pause()
    """,
    "a lock that a thread of a child releases": """
        turn = mp.Lock()
        turn.acquire()
        mp.Process(target=lambda: (work(), turn.release())).start()
        turn.acquire()
    """,
    "a periodic worker that stops itself": """
        stop = Event()
        def rounds():
            while not stop.wait(SECONDS):
                stop.set()
        worker = Thread(target=rounds); worker.start(); worker.join()
    """,
    "a FIFO that an orphan opens late": """
        os.mkfifo("answer")
        if os.fork() == 0:
            if os.fork() == 0:
                os.setsid(); work(); open("answer", "w").close()
            os._exit(0)
        os.wait()
        open("answer").read()
    """,
    "an event that a native timer sets": """
        import ctypes
        done, libc, timer = Event(), ctypes.CDLL("librt.so.1"), ctypes.c_void_p()
        callback = ctypes.CFUNCTYPE(None, ctypes.c_void_p)(lambda _: done.set())
        by_thread = (ctypes.c_long * 8)(0, 2 << 32, ctypes.cast(callback, ctypes.c_void_p).value)
        libc.timer_create(time.CLOCK_MONOTONIC, by_thread, ctypes.byref(timer))
        libc.timer_settime(timer, 0, (ctypes.c_long * 4)(0, 0, SECONDS, 0), None)
        done.wait()
    """,
    "a wait that a child interrupts": """
        subprocess.Popen(f"sleep {SECONDS}; kill -INT {os.getpid()}", shell=True)
        signal.signal(signal.SIGINT, signal.default_int_handler)
        try:
            queue.Queue().get()
        except KeyboardInterrupt:
            pass
    """,
    "a wait that another thread's exit ends": """
        def leave():
            time.sleep(SECONDS)
            os._exit(0)
        Thread(target=leave, daemon=True).start()
        queue.Queue().get()
    """,
}

CASES = [Case(name, None, text, prelude=PRELUDE + _HELPERS) for name, text in _PROGRAMS.items()]
