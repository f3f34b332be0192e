"""Hangs among the tasks of other schedulers, in great crowds of tasks, and in MPI's rarer calls."""

from harness import READY

from catalogue.case import NO_CAUSE, Case
from catalogue.services import BUSY, mpi

PACKAGES = (
    "anyio==4.17.0 curio==1.6 eventlet==0.41.4 gevent==26.9.0 nest_asyncio==1.6.0 trio==0.35.0 "
    "twisted==26.10.0"
)
GEVENT = "from gevent import monkey; monkey.patch_all(); import gevent, threading, queue\n"
EVENTLET = "import eventlet; eventlet.monkey_patch(); import threading\n"
TWISTED = """\
from twisted.internet import defer, reactor, task
sleep = lambda seconds: task.deferLater(reactor, seconds)
"""
SAME_ORDER = [("b, a", "a, b")]
AWAITING = """\
async def work():
    for step in range(10**9):
        await sleep(0.01)
async def take(first, second):
    async with first:
        await sleep(0.1)
        async with second:  # culprit
            await work()
"""
BLOCKING = AWAITING.replace("async ", "").replace("await sleep", "time.sleep").replace("await ", "")


def pair(name, code, imports, program, twin=(), **options):
    options = {"packages": PACKAGES, "settle": 1, **options}
    case = Case(name, code, program, prelude=READY + imports, **options)
    return [case, case.twin(*twin)] if twin else [case]


def opposite_orders(library, imports, program, **options):
    name = f"{library}: two locks in opposite orders"
    says = "holds `second`"
    return pair(name, "lock-deadlock", imports, program, SAME_ORDER, says=says, **options)


def crowd(count):
    return pair(
        f"asyncio: {count} tasks behind a lock",
        "lock-deadlock",
        "import asyncio\n",
        f"""
        async def one(gate):
            async with gate:  # culprit
                for step in range(10**9):
                    await asyncio.sleep(0.01)
        async def main():
            gate = asyncio.Lock()
            async with gate:
                tasks = [asyncio.create_task(one(gate)) for _ in range({count})]
                await asyncio.sleep(0); ready()
                await asyncio.gather(*tasks)  # culprit
        asyncio.run(main())
        """,
        [("        await asyncio.gather", "    await asyncio.gather")],
        says="holds `gate`",
        packages="",
        timeout=12,
    )


LOCKS = [
    *opposite_orders(
        "trio",
        "import trio; from trio import sleep\n" + AWAITING,
        """
        async def main():
            a, b = trio.Lock(), trio.Lock()
            async with trio.open_nursery() as nursery:
                nursery.start_soon(take, a, b); nursery.start_soon(take, b, a); ready()
        trio.run(main)
        """,
    ),
    *opposite_orders(
        "anyio on trio",
        "import anyio; from anyio import sleep\n" + AWAITING,
        """
        async def main():
            a, b = anyio.Semaphore(1), anyio.CapacityLimiter(1)
            async with anyio.create_task_group() as group:
                group.start_soon(take, a, b); group.start_soon(take, b, a); ready()
        anyio.run(main, backend="trio")
        """,
    ),
    *opposite_orders(
        "curio",
        "import curio; from curio import sleep\n" + AWAITING,
        """
        async def main():
            a, b = curio.Lock(), curio.Lock()
            async with curio.TaskGroup() as group:
                await group.spawn(take, a, b); await group.spawn(take, b, a); ready()
        curio.run(main)
        """,
    ),
    *opposite_orders(
        "twisted",
        TWISTED + AWAITING,
        """
        a, b = defer.DeferredLock(), defer.DeferredLock()
        defer.ensureDeferred(take(a, b)); defer.ensureDeferred(take(b, a)); ready()
        reactor.run()
        """,
    ),
    *opposite_orders(
        "gevent",
        GEVENT + BLOCKING,
        """
        import socket; listener = socket.create_server(("127.0.0.1", 0))
        a, b = threading.Lock(), threading.Lock()
        gevent.spawn(take, a, b); gevent.spawn(take, b, a); ready()
        listener.accept()
        """,
    ),
    *opposite_orders(
        "eventlet",
        EVENTLET + BLOCKING,
        """
        a, b = threading.Lock(), threading.Lock()
        tasks = [eventlet.spawn(take, a, b), eventlet.spawn(take, b, a)]; ready()
        tasks[0].wait()
        """,
    ),
    *opposite_orders(
        "nest_asyncio",
        "import asyncio, nest_asyncio; nest_asyncio.apply(); from asyncio import sleep\n"
        + AWAITING,
        """
        async def both():
            a, b = asyncio.Lock(), asyncio.Lock()
            await asyncio.gather(take(a, b), take(b, a))
        async def main():
            ready(); asyncio.run(both())
        asyncio.run(main())
        """,
    ),
]

UNREAD = [
    *pair(
        "trio: an event that nobody sets, beside a server",
        NO_CAUSE,
        "import trio\n",
        """
        async def echo(stream):
            await stream.send_all(await stream.receive_some())
        async def warm_up(loaded):
            await loaded.wait()  # culprit
        async def main():
            loaded = trio.Event()
            async with trio.open_nursery() as nursery:
                nursery.start_soon(warm_up, loaded); ready()
                await trio.serve_tcp(echo, 0, host="127.0.0.1")
        trio.run(main)
        """,
        [("trio.Event()", "trio.Event(); loaded.set()")],
    ),
    *pair(
        "trio: a channel that nobody feeds, beside a heartbeat",
        NO_CAUSE,
        "import trio\n",
        """
        async def heartbeat():
            while True:
                await trio.sleep(0.05); print("alive")
        async def produce(outbox):
            for step in range(3):
                await trio.sleep(0.01); await outbox.send(step)
        async def main():
            outbox, inbox = trio.open_memory_channel(0)
            async with trio.open_nursery() as nursery:
                nursery.start_soon(heartbeat); nursery.start_soon(produce, outbox); ready()
                async for item in inbox:  # culprit
                    pass
        trio.run(main)
        """,
        [("range(3)", "range(10**9)")],
    ),
    *pair(
        "gevent: an event that nobody sets, beside a server",
        NO_CAUSE,
        GEVENT,
        """
        from gevent.pywsgi import WSGIServer
        def warm_up(loaded):
            loaded.wait()  # culprit
        loaded = threading.Event()
        gevent.spawn(warm_up, loaded); ready()
        WSGIServer(("127.0.0.1", 0), print).serve_forever()
        """,
        [("threading.Event()", "threading.Event(); loaded.set()")],
    ),
    *pair(
        "gevent: a queue that nobody feeds, with nothing patched",
        NO_CAUSE,
        "import gevent, gevent.queue\n",
        """
        def heartbeat():
            while True:
                gevent.sleep(0.05); print("alive")
        def produce(items):
            for step in range(3):
                gevent.sleep(0.01); items.put(step)
        def consume(items):
            for item in items:  # culprit
                pass
        items = gevent.queue.Queue()
        gevent.spawn(heartbeat); gevent.spawn(produce, items); ready()
        gevent.spawn(consume, items).join()
        """,
        [("range(3)", "range(10**9)")],
    ),
    *pair(
        "twisted: a Deferred that never fires, beside a server",
        NO_CAUSE,
        TWISTED,
        """
        from twisted.internet import protocol
        @defer.inlineCallbacks
        def warm_up(loaded):
            yield loaded  # culprit
        loaded = defer.Deferred()
        reactor.listenTCP(0, protocol.ServerFactory(), interface="127.0.0.1")
        warm_up(loaded); ready(); reactor.run()
        """,
        [("defer.Deferred()", "defer.succeed(None)")],
    ),
]

LOOKALIKES = [
    *pair(
        "trio: a deadlock that a timeout ends",
        None,
        "import trio; from trio import sleep\n" + AWAITING,
        """
        async def main():
            a, b = trio.Lock(), trio.Lock()
            with trio.move_on_after(25):
                async with trio.open_nursery() as nursery:
                    nursery.start_soon(take, a, b); nursery.start_soon(take, b, a); ready()
        trio.run(main)
        """,
    ),
    *pair(
        "gevent: short tasks behind a semaphore",
        None,
        GEVENT,
        """
        limit = threading.Semaphore(3)
        def fetch(page):
            with limit:
                time.sleep(0.2)
        ready(); gevent.joinall([gevent.spawn(fetch, page) for page in range(3000)])
        """,
    ),
]


def absent_from(name, call):
    program = f"""
        if rank == 1:
            time.sleep(10**5)  # culprit
        {call}
        """
    return mpi(
        f"a rank that skips {name}", "rank-absent", program, name, [("time.sleep(10**5)", BUSY)]
    )


CASES = [
    *LOCKS,
    *UNREAD,
    *LOOKALIKES,
    *crowd(50_000),
    *absent_from("Create_cart", "comm.Create_cart([3])"),
    *absent_from("Win.Allocate", "MPI.Win.Allocate(8, comm=comm)"),
]
