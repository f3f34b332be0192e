"""Hangs among asyncio's tasks, with their healthy twins."""

from dataclasses import replace

from catalogue.case import NO_CAUSE, PRELUDE, Case

HELPERS = """\
import asyncio, socket, concurrent.futures as futures
async def heartbeat():
    while True:
        await asyncio.sleep(0.05); print("alive")
async def work():
    for step in range(10**9):
        await asyncio.sleep(0.01)
def run(main):
    async def beside():
        beating = asyncio.create_task(heartbeat())
        ready()
        await main
    asyncio.run(beside())
"""
UVLOOP = "import uvloop; asyncio.set_event_loop_policy(uvloop.EventLoopPolicy())\n"


def pair(name, code, program, says="", twin=(), **options):
    case = Case(f"asyncio: {name}", code, program, says, prelude=PRELUDE + HELPERS, **options)
    return [case, case.twin(*twin)] if twin else [case]


PLAIN = [
    *pair(
        "two locks in opposite orders",
        "lock-deadlock",
        """
        async def take(first, second):
            async with first:
                await asyncio.sleep(0.1)
                async with second:  # culprit
                    await work()
        async def main():
            a, b = asyncio.Lock(), asyncio.Lock()
            await asyncio.gather(take(a, b), take(b, a))
        run(main())
        """,
        "holds `second`",
        [("take(b, a)", "take(a, b)")],
    ),
    *pair(
        "a semaphore that its holders need again",
        "lock-deadlock",
        """
        async def fetch(limit, depth):
            async with limit:  # culprit
                await asyncio.sleep(0.05)
                await (fetch(limit, depth - 1) if depth else work())
        async def main():
            limit = asyncio.Semaphore(3)
            await asyncio.wait([asyncio.create_task(fetch(limit, 1)) for _ in range(8)])
        run(main())
        """,
        twin=[("Semaphore(3)", "Semaphore(10)")],
    ),
    *pair(
        "a consumer that died",
        "worker-lost",
        """
        async def consume(items):
            while True:
                item = await items.get()
                await asyncio.sleep(0.01)
                total = 1 / (item - 5)  # culprit
        async def main():
            items = asyncio.Queue(2)
            consumer = asyncio.create_task(consume(items), name="consumer")
            for number in range(10**9):
                await items.put(number)
        run(main())
        """,
        "task consumer died of ZeroDivisionError",
        [("item - 5", "item + 5")],
    ),
    *pair(
        "an event whose setter has returned",
        "worker-lost",
        """
        async def load(loaded, path=None):
            if path is None:
                return
            await work(); loaded.set()
        async def main():
            loaded = asyncio.Event()
            asyncio.create_task(load(loaded))
            await loaded.wait()  # culprit
        run(main())
        """,
        twin=[("load(loaded))", "load(loaded, 'weights'))")],
    ),
    *pair(
        "a sleep on the loop's thread",
        "event-loop-blocked",
        """
        async def main():
            await asyncio.sleep(0.1)
            time.sleep(10**5)  # culprit
        run(main())
        """,
        "1 other task cannot run",
        [("time.sleep(10**5)", "await asyncio.sleep(20)")],
    ),
    *pair(
        "a threading lock across an await",
        "event-loop-blocked",
        """
        lock = Lock()
        async def save():
            with lock:  # culprit
                await work()
        async def main():
            await asyncio.gather(save(), save())
        run(main())
        """,
        "asyncio.Lock",
        [("save(), save()", "save(), work()")],
    ),
    *pair(
        "an executor's thread that deadlocks",
        "lock-deadlock",
        """
        lock = Lock()
        def tokenize():
            with lock:
                with lock:  # culprit
                    sum(i for i in range(10**12))
        async def main():
            await asyncio.wait_for(asyncio.to_thread(tokenize), 10**4)
        run(main())
        """,
        twin=[("Lock()", "threading.RLock()")],
    ),
    *pair(
        "a thread that waits for a task which waits for it",
        "lock-deadlock",
        """
        async def flush(lock):
            async with lock:  # culprit
                await work()
        def callback(loop, lock):
            asyncio.run_coroutine_threadsafe(flush(lock), loop).result()  # culprit
        async def main():
            lock, loop = asyncio.Lock(), asyncio.get_running_loop()
            async with lock:
                await loop.run_in_executor(None, callback, loop, lock)  # culprit
        asyncio.run(ready() and main())
        """,
        twin=[("callback, loop, lock)", "callback, loop, asyncio.Lock())")],
    ),
    *pair(
        "a flag that nobody sets",
        NO_CAUSE,
        """
        async def main():
            state = {"loaded": False}
            while not state["loaded"]:  # culprit
                await asyncio.sleep(0.1)  # culprit
        run(main())
        """,
    ),
    *pair(
        "a handler that deadlocks under its client",
        "lock-deadlock",
        """
        async def handle(reader, writer):
            await reader.readline()
            async with lock:
                async with lock:  # culprit
                    await work()
        async def main():
            global lock
            lock = asyncio.Lock()
            server = await asyncio.start_server(handle, "127.0.0.1", 0)
            reader, writer = await asyncio.open_connection(*server.sockets[0].getsockname())
            writer.write(b"hello\\n")
            await reader.readline()
        run(main())
        """,
        twin=[("        async with lock:  #", "        if True:  #")],
    ),
    *pair(
        "a server that never answers",
        "network-wait",
        """
        server = socket.create_server(("127.0.0.1", 0))
        async def main():
            reader, writer = await asyncio.open_connection(*server.getsockname())
            writer.write(b"hello")
            await reader.read(10)  # culprit
        run(main())
        """,
    ),
    *pair(
        "a child that never ends",
        "lock-deadlock",
        """
        if sys.argv[1:]:
            with (lock := Lock()):
                lock.acquire()  # culprit
        async def main():
            child = await asyncio.create_subprocess_exec(sys.executable, "train.py", "child")
            await child.wait()
        run(main())
        """,
        twin=[("lock.acquire()", "sum(i for i in range(10**12))")],
        settle=1.5,
    ),
    *pair(
        "a timer that will set the event",
        None,
        """
        async def main():
            for step in range(10**9):
                done = asyncio.Event()
                asyncio.get_running_loop().call_later(0.2, done.set)
                await done.wait()
        run(main())
        """,
    ),
    *pair(
        "workers beside a main task that is parked",
        None,
        """
        async def main():
            workers = [asyncio.create_task(work()) for _ in range(1000)]
            await asyncio.Event().wait()
        run(main())
        """,
    ),
]
ON_UVLOOP = ("opposite orders", "consumer that died", "loop's thread", "under its client")
CASES = PLAIN + [
    replace(case, name=case.name.replace("asyncio", "uvloop"), prelude=case.prelude + UVLOOP)
    for case in PLAIN
    if any(words in case.name for words in ON_UVLOOP)
]
