"""Hangs whose causes show alike in any library: forks, ended workers, pools, flags and pipes."""

from catalogue.case import C_LIBRARY, NO_CAUSE, Case


def inside(name, code, says, program, *swaps, **options):
    program = f"\n        import courier{program}"
    return pair(f"in a library: {name}", code, says, program, *swaps, library=COURIER, **options)


def pair(name, code, says, program, *swaps, **options):
    case = Case(name, code, program, says, **options)
    return [case, case.twin(*swaps)]


SHARED_MUTEX = """
#include <pthread.h>
#include <sys/mman.h>
static pthread_mutex_t *journal;
void open_journal(void) {
    pthread_mutexattr_t shared;
    pthread_mutexattr_init(&shared);
    pthread_mutexattr_setpshared(&shared, PTHREAD_PROCESS_SHARED);
    pthread_mutexattr_setrobust(&shared, PTHREAD_MUTEX_ROBUST);
    journal = mmap(0, sizeof *journal, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0);
    pthread_mutex_init(journal, &shared);
}
void begin(void) { pthread_mutex_lock(journal); }
void commit(void) { pthread_mutex_unlock(journal); }
"""
NATIVE_POOL = """
#include <pthread.h>
static pthread_mutex_t guard = PTHREAD_MUTEX_INITIALIZER;
static pthread_cond_t changed = PTHREAD_COND_INITIALIZER;
static pthread_t worker;
static int tasks;
void *serve_tasks(void *unused) {
    for (pthread_mutex_lock(&guard);; pthread_cond_wait(&changed, &guard))
        if (tasks) tasks = 0, pthread_cond_broadcast(&changed);
}
void run_task(void) {
    if (!worker) pthread_create(&worker, 0, serve_tasks, 0);
    pthread_mutex_lock(&guard);
    for (tasks = 1, pthread_cond_broadcast(&changed); tasks;) pthread_cond_wait(&changed, &guard);
    pthread_mutex_unlock(&guard);
}
#ifdef JOINS_AT_EXIT
__attribute__((destructor)) void stop_pool(void) { pthread_join(worker, 0); }
#endif
"""
COURIER = """
    import queue, socket, threading, time
    from concurrent.futures import Future
    class Bus:
        def __init__(self, callback):
            self._messages, self._pending = queue.Queue(), 0
            self._thread = threading.Thread(target=self._deliver, args=[callback], daemon=True)
            self._thread.start()
        def _deliver(self, callback):
            while True:
                callback(self._messages.get())
                self._pending -= 1
        def send(self, message):
            self._pending += 1
            self._messages.put(message)
        def flush(self):
            while self._pending:
                time.sleep(0.02)
    class Channel:
        def __init__(self, connection):
            self._connection, self._calls = connection, []
            self._threads = [threading.Thread(target=f, daemon=True) for f in (self._read, _tick)]
            for thread in self._threads:
                thread.start()
        def _read(self):
            while answer := self._connection.recv(1):
                self._calls.pop().set_result(answer)
        def call(self):
            self._calls.append(future := Future())
            self._connection.send(b"?")
            return future.result()
    def _tick():
        for beat in range(10**9):
            time.sleep(0.1)
    class Lease:
        def __init__(self, pool):
            self._pool = pool
        def close(self):
            self._pool._free.put(None)
    class LinePool:
        def __init__(self, max_size):
            self._free = queue.Queue(max_size)
            for _ in range(max_size):
                self._free.put(None)
        def acquire(self):
            self._free.get()
            return Lease(self)
    class Journal:
        def __init__(self):
            self._lock = threading.Lock()
        def write(self, line):
            with self._lock:
                time.sleep(0.3)
    def parse(stream):
        fields = []
        while (field := _field(stream)) != [b">"]:
            fields = [*fields[-99:], field]
        return fields
    def _field(stream):
        return [part for part in stream.read(1).split()]
    def download(arrived):
        arrived.wait()
    def connect(path):
        while True:
            try:
                return socket.socket(socket.AF_UNIX).connect(path)
            except OSError as error:
                time.sleep(0.1)
"""
NATIVE = f"import ctypes; native = ctypes.CDLL({C_LIBRARY!r})"
AT_EXIT = Case(
    "a native pool that is joined at exit",
    "exit-blocked",
    f"{NATIVE}\nnative.run_task(); ready()\n",
    "stop_pool",
    c_source=f"#define JOINS_AT_EXIT\n{NATIVE_POOL}",
)

CASES = [
    *pair(
        "an executor that a fork has left without its thread",
        "fork-inherited-lock",
        "thread ThreadPoolExecutor-0_0, lost in a fork",
        """
        from concurrent.futures import ThreadPoolExecutor
        pool = ThreadPoolExecutor(1)
        pool.submit(int).result()
        def work():
            for step in range(10**9):
                pool.submit(time.sleep, 0.01).result()  # culprit
        child = mp.Process(target=work)
        child.start(); ready(); child.join()
        """,
        ("pool.submit(int).result()", ""),
    ),
    *pair(
        "an event loop that a fork has left without its thread",
        "fork-inherited-lock",
        "an event loop's thread, lost in a fork",
        """
        import asyncio
        def start_loop():
            loop = asyncio.new_event_loop()
            Thread(target=loop.run_forever, daemon=True).start(); time.sleep(0.2)
            return loop
        def work(loop):
            for step in range(10**9):
                asyncio.run_coroutine_threadsafe(asyncio.sleep(0.01), loop).result()  # culprit
        loop = start_loop()
        child = mp.Process(target=lambda: work(loop))
        child.start(); ready(); child.join()
        """,
        ("lambda: work(loop)", "lambda: work(start_loop())"),
    ),
    *pair(
        "a native pool that a fork has left without its thread",
        "fork-inherited-lock",
        "the parent has 1 thread of libcase",
        f"""
        {NATIVE}
        native.run_task()
        def work():
            for step in range(10**9):
                native.run_task()  # culprit
        child = mp.Process(target=work)
        child.start(); ready(); child.join()
        """,
        ("native.run_task()\ndef", "def"),
        c_source=NATIVE_POOL,
    ),
    AT_EXIT,
    AT_EXIT.twin(("ready()\n", "ready()\nfor step in range(10**9): native.run_task()\n")),
    *pair(
        "a native mutex that another process keeps",
        "lock-held",
        "holds a native mutex",
        f"""
        {NATIVE}
        native.open_journal()
        def compact():
            for turn in range(10**9):
                native.begin()
                time.sleep(10**6)  # culprit
                native.commit(); time.sleep(0.01)
        mp.Process(target=compact).start(); time.sleep(0.3); ready()
        for step in range(10**9):
            native.begin(); native.commit(); time.sleep(0.01)
        """,
        ("10**6", "0.01"),
        c_source=SHARED_MUTEX,
    ),
    *pair(
        "a call into an event loop that nobody runs",
        "worker-lost",
        "an event loop that is not running",
        """
        import asyncio
        loop = asyncio.new_event_loop()
        thread = Thread(target=loop.run_forever, daemon=True)
        ready()
        for step in range(10**9):
            asyncio.run_coroutine_threadsafe(asyncio.sleep(0.01), loop).result()  # culprit
        """,
        ("ready()", "thread.start(); ready()"),
    ),
    *pair(
        "a pipe whose writing end its reader keeps",
        "pipe-held-open",
        "its own process keeps open",
        """
        ready()
        for step in range(10**9):
            reading, writing = os.pipe()
            subprocess.run(["echo", "done"], stdout=writing)
            with open(reading) as output:
                output.read()  # culprit
        """,
        ("stdout=writing)", "stdout=writing); os.close(writing)"),
    ),
    *pair(
        "a semaphore whose permits are all held by those who want more",
        "lock-deadlock",
        "all 2 permits of `downloads`",
        """
        downloads = threading.Semaphore(2)
        def fetch_all():
            for page in range(10**9):
                with downloads:
                    time.sleep(0.1)
                    with downloads:  # culprit
                        time.sleep(0.01)
        Thread(target=fetch_all).start(); ready(); fetch_all()
        """,
        ("Semaphore(2)", "Semaphore(4)"),
    ),
    *pair(
        "a flag that a task only sets, and a callback should clear",
        "no-progress",
        "`self.is_busy`, which is True; `on_done` (line 10) can change that",
        """
        import asyncio
        class Engine:
            def __init__(self):
                self.is_busy, self.answer = False, None
                self.callback = self.on_done
            def on_done(self):
                self.is_busy = False
                self.answer.set_result(None)
            async def generate(self):
                self.is_busy = True; self.answer = asyncio.Future()
                await self.answer
            async def drain(self):
                while self.is_busy:
                    await asyncio.sleep(0.05)  # culprit
        async def main():
            engine = Engine(); ready()
            for step in range(10**9):
                request = asyncio.create_task(engine.generate())
                await asyncio.sleep(0.01)
                await engine.drain()
        asyncio.run(main())
        """,
        ("await engine.drain()", "engine.on_done(); await engine.drain()"),
        status="inconclusive",
    ),
    *inside(
        "a callback that flushes its own bus",
        "lock-deadlock",
        "do not wait in `Bus.flush` inside the callback",
        """
        def on_message(message):
            bus.flush()  # culprit
        bus = courier.Bus(on_message); ready()
        for step in range(10**9):
            bus.send(step); bus.flush()
        """,
        ("bus.flush()  # culprit", "time.sleep(0.01)"),
    ),
    *inside(
        "a flush after a callback has raised",
        "worker-lost",
        "a thread of courier that has ended",
        """
        bus = courier.Bus(lambda message: message["loss"]); ready()
        for step in range(10**9):
            bus.send({"step": step})
            bus.flush()  # culprit
        """,
        ('"step"', '"loss"'),
    ),
    *inside(
        "a call whose reader has ended, beside a thread that ticks",
        "worker-lost",
        "`Channel._threads` refers to thread Thread-2 (_read), which has ended",
        """
        import socket
        ours, theirs = socket.socketpair()
        def answer():
            while theirs.recv(1):
                return theirs.close()
        Thread(target=answer).start()
        channel = courier.Channel(ours); ready()
        for step in range(10**9):
            channel.call()  # culprit
        """,
        ("return theirs.close()", 'time.sleep(0.01); theirs.send(b"!")'),
    ),
    *inside(
        "a pool whose places are kept in a list",
        "pool-exhausted",
        "has 2 in `lines`",
        """
        pool, lines = courier.LinePool(2), []
        ready()
        for step in range(10**9):
            lines.append(pool.acquire())  # culprit
            time.sleep(0.01)
        """,
        ("time.sleep(0.01)", "time.sleep(0.01); lines.pop().close()"),
    ),
    *inside(
        "a pool whose places were dropped",
        "pool-exhausted",
        "or raise `max_size`",
        """
        pool = courier.LinePool(2); ready()
        for step in range(10**9):
            pool.acquire()  # culprit
            time.sleep(0.01)
        """,
        ("pool.acquire()", "pool.acquire().close()"),
    ),
    *inside(
        "a signal's handler that writes during a write",
        "lock-deadlock",
        "courier 2.1 is not reentrant: do not call it from a signal's handler",
        """
        journal, seen = courier.Journal(), []
        def on_signal(*_):
            journal.write("stopping")  # culprit
        signal.signal(signal.SIGTERM, on_signal)
        threading.Timer(0.1, os.kill, [os.getpid(), signal.SIGTERM]).start(); ready()
        for step in range(10**9):
            journal.write(step)
        """,
        ('journal.write("stopping")', "seen.append(True)"),
    ),
    *inside(
        "a download that never comes, beside a metrics server",
        "no-progress",
        "is in courier 2.1: download (courier.py:",
        """
        from http.server import BaseHTTPRequestHandler, HTTPServer
        metrics = HTTPServer(("127.0.0.1", 0), BaseHTTPRequestHandler)
        Thread(target=metrics.serve_forever, daemon=True).start()
        arrived = Event(); ready()
        for step in range(10**9):
            courier.download(arrived)  # culprit
            time.sleep(0.01)
        """,
        ("ready()", "arrived.set(); ready()"),
        status="inconclusive",
    ),
    *inside(
        "a parser that goes round at the end of its input",
        NO_CAUSE,
        "is in courier 2.1: parse",
        """
        import io
        ready()
        for step in range(10**9):
            courier.parse(io.BytesIO(b"<page"))  # culprit
        """,
        ("<page", "<page>"),
    ),
    *pair(
        "a pool whose result cannot be unpickled",
        "worker-lost",
        "a thread of its pool that has ended",
        """
        class Refused(Exception):
            def __init__(self, path, status):
                super().__init__(path)
        def fetch(path):
            time.sleep(0.01); raise Refused(path, 403)
        pool = mp.Pool(2); ready()
        for step in range(10**9):
            pool.map(fetch, ["a", "b"])  # culprit
        """,
        ("raise Refused(path, 403)", "return path"),
    ),
    *inside(
        "retries without end",
        NO_CAUSE,
        "holds the exception FileNotFoundError",
        """
        import socket
        service = socket.socket(socket.AF_UNIX); ready()
        for step in range(10**9):
            courier.connect("service")  # culprit
            service.accept()[0].close(); time.sleep(0.01)
        """,
        ("ready()", 'service.bind("service"); service.listen(); ready()'),
    ),
]
