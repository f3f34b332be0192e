"""Locks, futures, queues and the GIL, within one process or across a fork."""

from catalogue.case import C_LIBRARY, Case


def ring(name, make, count=2, says=""):
    return Case(
        f"a ring of {name}",
        "lock-deadlock",
        f"""
        def main():
            locks, met = [{make} for _ in range({count})], threading.Barrier({count})
            def work(index):
                with locks[index]:
                    met.wait()
                    with locks[(index + 1) % {count}]:  # culprit
                        pass
            threads = [Thread(target=work, args=(i,)) for i in range({count})]
            [thread.start() for thread in threads]
            ready()
            threads[0].join()
        main()
        """,
        says,
    )


MUTEX = """
#include <pthread.h>
#include <unistd.h>
pthread_mutex_t mutex = PTHREAD_MUTEX_INITIALIZER;
void hold(int seconds) { pthread_mutex_lock(&mutex); sleep(seconds); pthread_mutex_unlock(&mutex); }
void call_back(void (*function)(void)) { pthread_mutex_lock(&mutex); sleep(1); function(); }
"""

GUARDS = {
    "a generator": """
import contextlib
@contextlib.contextmanager
def Guard(lock):
    with lock:  # culprit
        yield
""",
    "a class": """
class Guard:
    def __init__(self, inner): self.inner = inner
    def __enter__(self): self.inner.acquire()  # culprit
    def __exit__(self, *_): self.inner.release()
""",
}

CONSUMER = Case(
    "a producer thread that died",
    "worker-lost",
    """
    def produce(items):
        raise OSError
    items = queue.Queue()
    Thread(target=produce, args=(items,)).start()
    ready()
    while True:
        items.get()  # culprit
    """,
)
NESTED = Case(
    "tasks that wait for tasks of their own executor",
    "lock-deadlock",
    """
    from concurrent.futures import ThreadPoolExecutor
    pool = ThreadPoolExecutor(2)
    def outer(_):
        time.sleep(0.1)
        return pool.submit(lambda: sum(i for i in range(10**12))).result()  # culprit
    ready()
    list(pool.map(outer, range(2)))
    """,
)

CASES = [
    ring("five Locks", "Lock()", 5, "taken at train.py:"),
    ring("RLocks", "threading.RLock()"),
    ring("Conditions", "threading.Condition()"),
    ring("Semaphores", "threading.Semaphore()"),
    ring("multiprocessing locks", "mp.Lock()"),
    Case(
        "acquire calls in opposite orders, behind a main loop",
        "lock-deadlock",
        """
        class Store:
            def __init__(self):
                self.lock = Lock()
            def copy(self, other):
                self.lock.acquire()
                time.sleep(0.1)
                other.lock.acquire()  # culprit
        a, b = Store(), Store()
        Thread(target=a.copy, args=(b,)).start()
        Thread(target=b.copy, args=(a,)).start()
        ready()
        while True:
            time.sleep(1)
        """,
        "inferred",
    ),
    *(
        Case(
            f"locks inside {name}",
            "lock-deadlock",
            f"""{guard}
def work(first, second):
    with Guard(first):
        time.sleep(0.2)
        with Guard(second): pass
a, b = Lock(), Lock()
Thread(target=work, args=(a, b)).start(); ready()
work(b, a)
""",
            "inferred",
        )
        for name, guard in GUARDS.items()
    ),
    Case(
        "a queue joined without task_done",
        "lock-deadlock",
        """
        tasks = queue.Queue()
        def work():
            while True: tasks.get()  # culprit
        Thread(target=work).start(); tasks.put(1); ready()
        tasks.join()  # culprit
        """,
        "task_done",
    ),
    Case(
        "two processes and two locks",
        "lock-deadlock",
        """
        a, b = mp.Lock(), mp.Lock()
        def work(first, second):
            with first:
                time.sleep(0.3)
                with second:  # culprit
                    pass
        mp.Process(target=work, args=(a, b)).start()
        ready()
        work(b, a)
        """,
    ),
    Case(
        "a signal handler that takes its thread's lock",
        "lock-deadlock",
        """
        lock = Lock()
        def save(*_):
            with lock:  # culprit
                pass
        signal.signal(signal.SIGUSR1, save)
        ready()
        with lock:
            signal.raise_signal(signal.SIGUSR1)
        """,
        "holds itself",
    ),
    Case(
        "a join under a lock that the thread needs",
        "lock-deadlock",
        """
        lock = threading.RLock()
        def flush():
            lock.acquire()  # culprit
        ready()
        with lock:
            thread = Thread(target=flush)
            thread.start()
            thread.join()  # culprit
        """,
    ),
    Case(
        "a Lock used as a signal",
        None,
        """
        def work():
            sum(i for i in range(10**12))
            done.release()
        done = Lock()
        done.acquire()
        Thread(target=work).start()
        ready()
        done.acquire()
        """,
    ),
    Case(
        "threads that take turns at a lock",
        None,
        """
        lock = Lock()
        def work():
            for step in range(10**9):
                with lock:
                    time.sleep(0.7)
        Thread(target=work).start()
        ready()
        work()
        """,
    ),
    Case(
        "threads that contend for a lock in endless loops",
        None,
        """
        lock = Lock()
        def work():
            while True:
                with lock:
                    time.sleep(3)
        Thread(target=work).start()
        time.sleep(0.1); ready()
        work()
        """,
    ),
    NESTED,
    NESTED.twin(("Executor(2)", "Executor(3)")),
    Case(
        "two threads that each wait for the other's queue",
        "lock-deadlock",
        """
        requests, replies = queue.Queue(), queue.Queue()
        def serve():
            replies.put(requests.get())  # culprit
        Thread(target=serve).start()
        ready()
        requests.put(replies.get())  # culprit
        """,
    ),
    CONSUMER,
    CONSUMER.twin(("raise OSError", "[(time.sleep(3), items.put(i)) for i in range(999)]")),
    *(
        Case(
            f"a {kind} whose holder raised",
            "lock-held",
            f"""
            lock = threading.{kind}()
            def update():
                lock.acquire()
                raise OSError
            thread = Thread(target=update)
            thread.start(); thread.join(); ready()
            with lock:  # culprit
                pass
            """,
            says,
        )
        for kind, says in [("Lock", "holder is unknown"), ("RLock", "holder has ended")]
    ),
    Case(
        "a log handler that blocks with its lock",
        "lock-held",
        """
        import logging
        class Shipper(logging.Handler):
            def emit(self, record):
                Event().wait()  # culprit
        logging.root.addHandler(Shipper())
        Thread(target=logging.error, args=("first",)).start()
        time.sleep(0.2); ready()
        logging.error("second")
        """,
        "logging's lock",
    ),
    Case(
        "a Pool worker forked under a native mutex",
        "fork-inherited-lock",
        f"""
        import ctypes
        library = ctypes.CDLL("{C_LIBRARY}")
        def task(_):
            library.hold(0)  # culprit
        Thread(target=library.hold, args=(1,)).start()
        time.sleep(0.2); ready()
        mp.Pool(1).map(task, [1])
        """,
        c_source=MUTEX,
    ),
    Case(
        "a native mutex and the GIL in opposite orders",
        "gil-held",
        f"""
        import ctypes
        callback = ctypes.CFUNCTYPE(None)(lambda: None)
        Thread(target=ctypes.CDLL("{C_LIBRARY}").call_back, args=(callback,)).start()
        time.sleep(0.2); ready()
        ctypes.PyDLL("{C_LIBRARY}").hold(0)  # culprit
        """,
        c_source=MUTEX,
        settle=1.2,
    ),
    Case(
        "a rank deadlocked among idle threads",
        "lock-deadlock",
        """
        import asyncio, concurrent.futures
        concurrent.futures.ThreadPoolExecutor(2).submit(print)
        Thread(target=asyncio.new_event_loop().run_forever).start()
        Thread(target=lambda: queue.Queue().get()).start()
        lock = Lock()
        ready()
        if rank == 1:
            with lock:
                with lock:  # culprit
                    pass
        dist.barrier()
        """,
        ranks=3,
    ),
    Case(
        "idle threads beside a training loop",
        None,
        """
        import asyncio, concurrent.futures
        concurrent.futures.ThreadPoolExecutor(2).submit(print)
        Thread(target=asyncio.new_event_loop().run_forever).start()
        Thread(target=lambda: queue.Queue().get()).start()
        pool = mp.Pool(2)
        ready()
        for step in range(10**9):
            time.sleep(0.5)
        """,
    ),
]
