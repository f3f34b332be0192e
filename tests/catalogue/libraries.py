"""Hangs inside real libraries, at the versions that public reports name, each with a healthy twin.

The programs are our own. The comment above each is its label: the true cause, what a right report
must name, and the real fix. The labels are model-written, from the report and from py-spy's native
stacks, before hangscope was run on the case. A case with NO_CAUSE gets only the general finding.
"""

from dataclasses import replace

from harness import READY

from catalogue.case import NO_CAUSE, Case


def hang(name, code, says, packages, program, prelude=READY, **options):
    options |= {"packages": packages, "prelude": prelude, "may_blame_fewer": True}
    return Case(name, code, program, says, **options)


# Cause: the parent's first query starts polars' native thread pool. The forked workers inherit the
# pool without its threads, hand it their queries, and wait for ever.
# Must name: the workers' line in polars, and that its threads were lost in the fork.
# Fix: start the workers with "spawn".
POLARS = hang(
    "polars: a query in a forked worker (pola-rs/polars#20284)",
    "fork-inherited-lock",
    "the threads of polars, lost in a fork",
    "polars==1.14.0",
    """
    import multiprocessing
    import polars as pl
    sales = pl.DataFrame({"shop": [n % 40 for n in range(4000)], "price": range(4000)})
    def revenue(lowest):
        dear = pl.col("price") >= lowest
        return sales.lazy().filter(dear).group_by("shop").sum().collect().height  # culprit
    if __name__ == "__main__":
        print(revenue(0), "shops")
        with multiprocessing.get_context("fork").Pool(2) as pool:
            pool.map(abs, [1, 2])
            ready()
            for day in range(3000):
                print(day, pool.map(revenue, [100, 2000]), flush=True)
                time.sleep(0.1)
    """,
    settle=1,
)

# Cause: the sink raises KeyError on a record without "step". With catch=False that ends loguru's
# writer thread, and complete() waits for that thread to confirm.
# Must name: logger.complete(), and that the handler's writer thread has ended (of the KeyError).
# Fix: loguru 0.7.0, whose writer survives; or catch=True, or a sink that does not raise.
LOGURU = hang(
    "loguru: complete() after a sink has raised (Delgan/loguru#647)",
    "worker-lost",
    "loguru-writer-1",
    "loguru==0.6.0",
    """
    from loguru import logger
    steps = []
    def remember(message):
        steps.append(message.record["extra"]["step"])
    logger.add(remember, enqueue=True, catch=False)
    ready()
    for step in range(3000):
        logger.info("trained", step=step)
        if step % 50 == 0:
            logger.info("checkpoint written")
        logger.complete()  # culprit
        time.sleep(0.1)
    """,
)

# Cause: both threads of the server's executor run Checkout, which calls Price on the same server.
# Those calls are queued behind the handlers that wait for them.
# Must name: the handlers' line, and that they hold all of the pool's threads (max_workers=2).
# Fix: more workers than there can be outer calls, or no call from a handler to its own server.
GRPC = hang(
    "grpcio: handlers call the server that they fill (grpc/grpc#8616)",
    "pool-exhausted",
    "max_workers=2",
    "grpcio==1.68.1",
    """
    from concurrent.futures import ThreadPoolExecutor
    import grpc
    def price(item, context):
        return b"9.99"
    def checkout(item, context):
        time.sleep(0.2)
        return channel.unary_unary("/Shop/Price")(item)  # culprit
    unary = grpc.unary_unary_rpc_method_handler
    methods = {"Price": unary(price), "Checkout": unary(checkout)}
    shop = grpc.method_handlers_generic_handler("Shop", methods)
    server = grpc.server(ThreadPoolExecutor(max_workers=2), [shop])
    port = server.add_insecure_port("127.0.0.1:0")
    server.start()
    channel = grpc.insecure_channel(f"127.0.0.1:{port}", [("grpc.enable_http_proxy", 0)])
    ready()
    for number in range(3000):
        orders = [channel.unary_unary("/Shop/Checkout").future(item) for item in (b"tea", b"jam")]
        print(number, [order.result() for order in orders], flush=True)
    """,
    is_alone=True,
    settle=1,
)

# Cause: the main thread holds h5py's global lock while it waits for fsspec's IO thread to fetch
# bytes. The collector runs on that thread and frees an h5py object of an earlier Shard, which is
# in a reference cycle. That needs the same lock.
# Must name: the main thread in h5py, and that fsspecIO, in a deallocation by the collector, waits
# for the lock which it holds. The aiohttp or asyncio line on which the collector began is innocent.
# Fix: no cycle that holds h5py objects, or no automatic collection during reads.
H5PY = hang(
    "h5py: the collector frees a dataset on fsspec's thread (h5py/h5py#2019)",
    "lock-deadlock",
    "run by the garbage collector",
    "h5py==3.12.1 fsspec==2024.6.1 aiohttp==3.10.10 requests==2.32.3 numpy==2.1.3",
    """
    import http.server, pathlib
    import fsspec, h5py
    with h5py.File("shard.h5", "w") as file:
        file["tokens"] = range(1000)
    class Store(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            body = pathlib.Path("shard.h5").read_bytes()
            first, last = self.headers.get("Range", f"bytes=0-{len(body)}")[6:].split("-")
            body = body[int(first) : int(last) + 1]
            self.send_response(206 if "Range" in self.headers else 200)
            self.send_header("Content-Length", str(len(body)))
            self.end_headers()
            self.wfile.write(body * (self.command == "GET"))
        do_HEAD = do_GET
        def log_message(self, *words):
            pass
    with http.server.HTTPServer(("127.0.0.1", 0), Store) as store:
        url = f"http://127.0.0.1:{store.server_port}/shard.h5"
        if os.fork() == 0:  # a remote service, so outside the job's process tree
            os.setsid()
            if os.fork() == 0:
                store.serve_forever()
            os._exit(0)
        os.wait()
    class Shard:
        def __init__(self):
            self.file = h5py.File(fsspec.open(url, cache_type="none").open())  # culprit
            self.tokens = self.file["tokens"]  # culprit
            self.readers = {"head": self.head}
        def head(self):
            return self.tokens[:8]  # culprit
    Shard().head()
    ready()
    for number in range(30000):
        print(number, Shard().head(), flush=True)
        time.sleep(0.01)
    """,
    is_alone=True,
    settle=4,
)

# Cause: one thread takes two FileLock objects for the same path, one inside the other. Each has
# its own descriptor, so the inner one polls for ever for a flock that its own thread holds.
# Must name: the inner `with`, cache.lock, and that this same process (thread) holds it.
# Fix: share one FileLock object, or pass is_singleton=True.
FILELOCK = hang(
    "filelock: two lock objects for one file in one thread (tox-dev/filelock#485)",
    "file-lock",
    "which it holds itself",
    "filelock==3.16.1",
    """
    import pathlib
    from filelock import FileLock
    def write_index(version):
        with FileLock("cache.lock"):  # culprit
            pathlib.Path("index").write_text(str(version))
    def refresh(version):
        with FileLock("cache.lock"):
            pathlib.Path("data").write_text("rows")
            write_index(version)
    ready()
    for version in range(3000):
        refresh(version)
        print("refreshed", version, flush=True)
        time.sleep(0.1)
    """,
)

# Cause: the engine's pool keeps an aiosqlite connection open. Since 0.22.0 SQLAlchemy no longer
# makes its thread a daemon, so the interpreter's exit waits for a thread that waits for queries.
# Must name: that the program has ended and the exit waits for aiosqlite's non-daemon worker thread.
# No thread is on a line of the program.
# Fix: `await engine.dispose()` before the end, or aiosqlite 0.21.0.
AIOSQLITE = hang(
    "aiosqlite: exit with a pooled connection still open (omnilib/aiosqlite#369)",
    "exit-blocked",
    "what you opened with aiosqlite 0.22.0",
    "aiosqlite==0.22.0 sqlalchemy==2.0.44 greenlet==3.2.4",
    """
    import asyncio
    from sqlalchemy import text
    from sqlalchemy.ext.asyncio import create_async_engine
    engine = create_async_engine("sqlite+aiosqlite:///runs.db")
    async def record(runs):
        for run in range(runs):
            async with engine.begin() as connection:
                await connection.execute(text("create table if not exists runs (id)"))
                await connection.execute(text("insert into runs values (:id)"), {"id": run})
            print("recorded", run, flush=True)
            await asyncio.sleep(0.1)
    ready()
    asyncio.run(record(2))
    """,
    settle=1,
)

# Cause: the writer drains its stream in a shielded scope, inside a task group that was cancelled.
# anyio 4.4.0 overlooks the shield, takes the writer for cancelled, and drops it from the stream's
# receivers. So the last send() finds no receiver, and the writer is never woken.
# Must name: the two tasks, one in send() and one in receive() of the same anyio memory stream.
# Fix: anyio 4.5.0.
ANYIO = hang(
    "anyio: a send passes over a shielded receiver (agronholm/anyio#771)",
    NO_CAUSE,
    "anyio 4.4.0",
    "anyio==4.4.0",
    """
    import anyio
    async def write(lines):
        with anyio.CancelScope(shield=True), open("audit.log", "a") as file:
            async for line in lines:  # culprit
                print(line, file=file)
    async def session(number):
        audit, lines = anyio.create_memory_object_stream()
        async with anyio.create_task_group() as group:
            group.start_soon(write, lines)
            try:
                await audit.send(f"{number} opened")
                await anyio.sleep(0.1)
                group.cancel_scope.cancel()
            finally:
                with anyio.CancelScope(shield=True), audit:
                    await audit.send(f"{number} closed")  # culprit
    async def main():
        ready()
        for number in range(3000):
            await session(number)
            print("served", number, flush=True)
    anyio.run(main)
    """,
)

# Cause: sync_to_async runs the middleware on asgiref's single thread, where async_to_sync waits for
# the view. The view's new task has lost track of that waiting thread, and queues its query on the
# same one-thread executor, behind the middleware.
# Must name: the middleware's thread in async_to_sync, which fills the executor that the query's
# task waits for.
# Fix: asgiref 3.8.1; or await the call without a task, or thread_sensitive=False.
ASGIREF = hang(
    "asgiref: sync_to_async in a task under sync middleware (django/asgiref#348)",
    "lock-deadlock",
    "max_workers=1",
    "asgiref==3.5.2",
    """
    import asyncio
    from asgiref.sync import ThreadSensitiveContext, async_to_sync, sync_to_async
    @sync_to_async
    def load_user(number):
        return {"id": number}
    async def view(number):
        user = asyncio.create_task(load_user(number))
        await asyncio.sleep(0.1)
        return await user  # culprit
    def middleware(number):
        return async_to_sync(view)(number)  # culprit
    async def serve():
        ready()
        for number in range(3000):
            async with ThreadSensitiveContext():
                print(await sync_to_async(middleware)(number), flush=True)
    asyncio.run(serve())
    """,
)

# Cause: the first .df() imports numpy while it initialises a C++ static, and lets go of the GIL to
# read a file. The other thread takes the GIL and waits, with it, for that static's guard.
# Must name: both threads in duckdb's .df(): one holds the GIL in a native wait
# (__cxa_guard_acquire), and the other, in an import, wants it.
# Fix: fetch one data frame before the threads start.
DUCKDB = hang(
    "duckdb: two threads fetch their first data frames (duckdb/duckdb#8098)",
    "gil-held",
    "cxa_guard_acquire",
    "duckdb==0.8.1 pandas==2.0.3 numpy==1.25.2",
    """
    from concurrent.futures import ThreadPoolExecutor
    import duckdb
    database = duckdb.connect()
    def total(limit):
        return database.cursor().execute(f"select sum(range) from range({limit})").df()  # culprit
    with ThreadPoolExecutor(2) as pool:
        ready()
        for number in range(3000):
            print(number, [frame.shape for frame in pool.map(total, [10, 20])], flush=True)
            time.sleep(0.1)
    """,
    settle=3,
)

# Cause: FastAPI runs endpoints, and the clean-up of their dependencies, under one limiter of 40
# threads. All 40 are endpoints that wait for a database connection. The connections belong to
# finished requests, whose sessions wait for a thread to be closed on. (With the pool's default
# timeout, the requests would fail after 30 s.)
# Must name: the endpoints' line, SQLAlchemy's exhausted pool (pool_size), and that its connections
# are held by requests that wait for anyio's exhausted thread limiter.
# Fix: fastapi 0.82.0, or close the session inside the endpoint.
FASTAPI = hang(
    "fastapi: sessions wait for a thread to be closed on (fastapi/fastapi#3205)",
    "pool-exhausted",
    "QueuePool (maxsize=4)",
    "fastapi==0.81.0 anyio==4.0.0 pydantic==1.10.13 sqlalchemy==1.4.46 uvicorn==0.20.0",
    """
    import socket
    import fastapi, sqlalchemy.orm, uvicorn
    engine = sqlalchemy.create_engine(
        "sqlite:///shop.db?check_same_thread=false",
        poolclass=sqlalchemy.pool.QueuePool, pool_size=4, max_overflow=0, pool_timeout=None,
    )
    app = fastapi.FastAPI()
    def database():
        with sqlalchemy.orm.Session(engine) as session:
            yield session
    @app.get("/stock")
    def stock(session=fastapi.Depends(database)):
        count = session.scalar(sqlalchemy.text("select 7"))  # culprit
        time.sleep(0.02)
        return count
    def shoppers(address):
        for burst in range(3000):
            clients = [socket.create_connection(address) for _ in range(100)]
            for client in clients:
                client.sendall(b"GET /stock HTTP/1.0\\r\\n\\r\\n")
            for client in clients:
                with client, client.makefile() as reply:
                    reply.read()
            time.sleep(0.2)
    listener = socket.create_server(("127.0.0.1", 0), backlog=200)
    if os.fork() == 0:  # remote clients, so outside the job's process tree
        os.setsid()
        if os.fork() == 0:
            shoppers(listener.getsockname())
        os._exit(0)
    os.wait()
    ready()
    uvicorn.Server(uvicorn.Config(app)).run([listener])
    """,
    is_alone=True,
    settle=3,
)

# Cause: each reply is left half read, in a reference cycle. The collector finalises one while its
# thread is inside httpcore's pool with the pool's lock held, and closing the reply takes that lock.
# Must name: the request's line, and that the thread waits for httpcore's lock, which it holds
# itself further up its stack, in a generator that the collector is closing.
# Fix: close each streamed response.
HTTPCORE = hang(
    "httpcore: the collector closes a stream under the pool's lock (encode/httpcore#996)",
    "lock-deadlock",
    "run by the garbage collector",
    "httpcore==1.0.7 httpx==0.28.1",
    """
    import http.server
    import httpx
    class Model(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            self.send_response(200)
            self.end_headers()
            self.wfile.write(b"token\\n" * 20)
        def log_message(self, *words):
            pass
    with http.server.HTTPServer(("127.0.0.1", 0), Model) as model:
        url = f"http://127.0.0.1:{model.server_port}/complete"
        if os.fork() == 0:  # a remote service, so outside the job's process tree
            os.setsid()
            if os.fork() == 0:
                model.serve_forever()
            os._exit(0)
        os.wait()
    client = httpx.Client(trust_env=False, limits=httpx.Limits(max_connections=None))
    class Completion:
        def __init__(self):
            self.reply = client.send(client.build_request("GET", url), stream=True)  # culprit
            self.tokens = self.read()
        def read(self):
            yield from self.reply.iter_lines()
    ready()
    for number in range(100_000):
        completion = Completion()
        print(number, next(completion.tokens), flush=True)
        time.sleep(0.002)
    """,
    is_alone=True,
    settle=4,
)

# Cause: quiet=True gives ffmpeg a pipe for stderr, which nobody reads. Its messages fill the pipe,
# so it stops reading frames, and the program's write to its stdin blocks too.
# Must name: the write, and that the ffmpeg child is blocked on its full stderr pipe, whose other
# end this process holds and does not read.
# Fix: no quiet=True with run_async (use -loglevel quiet), or read stderr.
FFMPEG = hang(
    "ffmpeg-python: frames written to a quiet encoder (kkroening/ffmpeg-python#195)",
    "pipe-full",
    "read the stderr of child",
    "ffmpeg-python==0.2.0 imageio-ffmpeg==0.5.1",
    """
    import ffmpeg, imageio_ffmpeg
    frames = ffmpeg.input("pipe:", format="rawvideo", pix_fmt="gray", s="64x64")
    video = frames.filter("showinfo").output("rollout.avi")  # logs each frame, so it hangs sooner
    encoder = video.run_async(imageio_ffmpeg.get_ffmpeg_exe(), pipe_stdin=True, quiet=True)
    ready()
    for number in range(100_000):
        encoder.stdin.write(bytes([number % 256]) * 64 * 64)  # culprit
        if number % 100 == 0:
            print("frame", number, flush=True)
        time.sleep(0.002)
    """,
    settle=5,
)

# Cause: a thread begins a write transaction inside another of the same environment. LMDB allows
# one writer, and the second waits for the writer's mutex, which its own thread holds.
# Must name: the inner begin(), in lmdb, on a native mutex that this same thread holds.
# Fix: use the outer transaction, or pass it as parent=.
LMDB = hang(
    "lmdb: a write transaction inside another (jnwatson/py-lmdb#39)",
    "lock-deadlock",
    "a native mutex, which it holds itself",
    "lmdb==1.4.1",
    """
    import lmdb
    store = lmdb.open("samples", sync=False)
    def save_length(length):
        with store.begin(write=True) as transaction:  # culprit
            transaction.put(b"length", b"%d" % length)
    ready()
    for number in range(3000):
        with store.begin(write=True) as batch:
            batch.put(b"%08d" % number, b"pixels")
            save_length(number + 1)
        print("stored", number, flush=True)
        time.sleep(0.1)
    """,
)

# Cause: start() is never awaited, so the producer has no task that fetches metadata. send() waits
# for the topic's metadata, on a future that only that task would complete.
# Must name: the task at send_and_wait(), in aiokafka's _wait_on_metadata, on a future that
# nothing is left to complete. No connection was made, so the broker is innocent.
# Fix: `await producer.start()` first.
AIOKAFKA = hang(
    "aiokafka: a send on a producer that was never started (aio-libs/aiokafka#759)",
    "worker-lost",
    "_wait_on_metadata",
    "aiokafka==0.8.0 kafka-python==2.0.2",
    """
    import asyncio, socketserver, struct
    import aiokafka
    from kafka.protocol import metadata, produce
    class Broker(socketserver.StreamRequestHandler):
        def handle(self):
            brokers = [(0, *self.server.server_address)]
            topics = [(0, "clicks", [(0, 0, 0, [0], [0])])]
            replies = {  # by API key
                0: produce.ProduceResponse[1]([("clicks", [(0, 0, 1)])], 0),
                3: metadata.MetadataResponse[0](brokers, topics),
            }
            while size := self.rfile.read(4):
                request = self.rfile.read(*struct.unpack(">i", size))
                reply = request[4:8] + replies[request[1]].encode()
                self.wfile.write(struct.pack(">i", len(reply)) + reply)
    with socketserver.ThreadingTCPServer(("127.0.0.1", 0), Broker) as broker:
        address = "%s:%d" % broker.server_address
        if os.fork() == 0:  # a remote service, so outside the job's process tree
            os.setsid()
            if os.fork() == 0:
                broker.serve_forever()
            os._exit(0)
        os.wait()
    async def main():
        producer = aiokafka.AIOKafkaProducer(bootstrap_servers=address, api_version="0.9")
        ready()
        for number in range(3000):
            await producer.send_and_wait("clicks", b"%d" % number)  # culprit
            print("sent", number, flush=True)
            await asyncio.sleep(0.1)
    asyncio.run(main())
    """,
    is_alone=True,
)

# Cause: a document whose words are nested lists raises TypeError in gensim's worker thread, which
# ends without saying that it is done. train() waits for its word on the progress queue.
# Must name: train(), waiting on a queue in gensim, and that the worker thread which would feed it
# has ended (of the TypeError).
# Fix: give each document a flat list of words.
GENSIM = hang(
    "gensim: train() after a worker thread has raised (piskvorky/gensim#1701)",
    "worker-lost",
    "_worker_loop",
    "gensim==4.3.3 numpy==1.26.4 scipy==1.13.1",
    """
    from gensim.models.doc2vec import Doc2Vec, TaggedDocument
    reviews = ["good tea. quick delivery", "stale jam. slow delivery"] * 50
    documents = [TaggedDocument(text.split(), [n]) for n, text in enumerate(reviews)]
    model = Doc2Vec(vector_size=16, min_count=1, workers=2)
    model.build_vocab(documents)
    documents.append(TaggedDocument([part.split() for part in reviews[0].split(".")], [0]))
    ready()
    for epoch in range(3000):
        model.train(documents, total_examples=len(documents), epochs=1)  # culprit
        print("epoch", epoch, flush=True)
        time.sleep(0.1)
    """,
)

CASES = [
    POLARS,
    POLARS.twin(('"fork"', '"spawn"')),
    LOGURU,
    replace(LOGURU.twin(), packages="loguru==0.7.0"),
    GRPC,
    GRPC.twin(("max_workers=2", "max_workers=4")),
    H5PY,
    H5PY.twin(('{"head": self.head}', '{"head": Shard.head}')),
    FILELOCK,
    FILELOCK.twin(('"cache.lock"', '"cache.lock", is_singleton=True')),
    AIOSQLITE,
    replace(
        AIOSQLITE.twin(("record(2)", "record(3000)")),
        packages=AIOSQLITE.packages.replace("0.22.0", "0.21.0"),
    ),
    ANYIO,
    replace(ANYIO.twin(), packages="anyio==4.5.0"),
    ASGIREF,
    replace(ASGIREF.twin(), packages="asgiref==3.8.1"),
    DUCKDB,
    DUCKDB.twin(("with ThreadPool", "total(1)\nwith ThreadPool")),
    FASTAPI,
    replace(FASTAPI.twin(), packages=FASTAPI.packages.replace("0.81.0", "0.82.0")),
    HTTPCORE,
    HTTPCORE.twin(("    time.sleep", "    completion.reply.close()\n    time.sleep")),
    FFMPEG,
    FFMPEG.twin((", quiet=True", ""), ('.avi")', '.avi", loglevel="quiet")')),
    LMDB,
    LMDB.twin(("write=True) as transaction", "write=True, parent=batch) as transaction")),
    AIOKAFKA,
    AIOKAFKA.twin(("    ready()", "    await producer.start()\n    ready()")),
    GENSIM,
    GENSIM.twin(('[part.split() for part in reviews[0].split(".")]', "reviews[0].split()")),
]
