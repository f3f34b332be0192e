"""More hangs like those of `libraries`, which were scored before any rule had seen them."""

from dataclasses import replace

from catalogue.case import NO_CAUSE, PRELUDE
from catalogue.libraries import hang

# A mock server stands for another machine, so it is outside the job's tree of processes.
MOCK = """
import socket, socketserver
def mock(handler):
    server = socketserver.ThreadingTCPServer(("127.0.0.1", 0), handler)
    server.handle_error = lambda *_: None
    if os.fork() == 0:
        os.setsid()
        if os.fork() == 0:
            server.serve_forever()
        os._exit(0)
    os.wait()
    server.socket.close()
    return server.server_address[1]
"""
SERVED = {"prelude": PRELUDE + MOCK, "is_alone": True}


def pair(name, code, says, packages, program, *swaps, fixed="", **options):
    """A hang and its healthy twin, which differs by `swaps` or has the `fixed` packages."""
    case = hang(name, code, says, packages, program, **{"prelude": PRELUDE, **options})
    return case, replace(case.twin(*swaps), packages=fixed or packages)


CASES = [
    # Cause: the unread output has used up the channel's window, so the command cannot end.
    # Name: the main thread, waiting in recv_exit_status with output unread.
    # Fix: read the output before asking for the status.
    *pair(
        "paramiko: exit status before a long output (paramiko/paramiko#448)",
        NO_CAUSE,
        "Channel.recv_exit_status",
        "paramiko==3.5.1",
        """
        import paramiko
        class Host(paramiko.ServerInterface):
            def check_auth_password(self, *_):
                return paramiko.AUTH_SUCCESSFUL
            def check_channel_request(self, *_):
                return paramiko.OPEN_SUCCEEDED
            def check_channel_exec_request(self, *_):
                return True
        class Sshd(socketserver.BaseRequestHandler):
            def handle(self):
                transport = paramiko.Transport(self.request)
                transport.add_server_key(paramiko.ECDSAKey.generate())
                transport.start_server(server=Host())
                while channel := transport.accept():
                    time.sleep(0.3)
                    channel.sendall(b"a line of the log\\n" * 200_000)
                    channel.send_exit_status(0)
                    channel.close()
        client = paramiko.SSHClient()
        client.set_missing_host_key_policy(paramiko.AutoAddPolicy())
        client.connect(
            "127.0.0.1", mock(Sshd), "job", "mock", look_for_keys=False, allow_agent=False
        )
        ready()
        for day in range(120):
            _, output, _ = client.exec_command(f"cat day{day}.log")
            status = output.channel.recv_exit_status()  # culprit
            text = output.read()
            print(day, status, len(text), flush=True)
            time.sleep(1)
        """,
        ("    text = output.read()\n", ""),
        ("    status =", "    text = output.read()\n    status ="),
        settle=2,
        **SERVED,
    ),
    # Cause: leaving the block calls term(), which waits for a socket that an error left open.
    # Name: the main thread, in the context's exit, which only it could have let finish.
    # Fix: close the sockets first, as pyzmq 24 does.
    *pair(
        "pyzmq: an error leaves a socket open (zeromq/pyzmq#1757)",
        NO_CAUSE,
        "zmq_ctx_term",
        "pyzmq==23.2.1",
        """
        import json, zmq
        def relay(text):
            with zmq.Context() as context:  # culprit
                inbox, outbox = context.socket(zmq.PULL), context.socket(zmq.PUSH)
                inbox.bind("inproc://records")
                outbox.connect("inproc://records")
                outbox.send_string(text)
                record = json.loads(inbox.recv())
                inbox.close(); outbox.close()
                return record
        ready()
        for step in range(100_000):
            try:
                print(step, relay("{" if step % 5 == 2 else "{}"), flush=True)
            except ValueError:
                print(step, "skipped", flush=True)
            time.sleep(0.1)
        """,
        fixed="pyzmq==24.0.1",
        is_alone=True,
        settle=1,
    ),
    # Cause: a child was killed holding tqdm's lock between processes. The monitor thread waits
    # for that lock, and an exit handler joins the monitor.
    # Name: the monitor thread, and the lock whose holder is dead. No live thread has a user's line.
    # Fix: do not join the monitor at exit, or do not kill a child that is writing.
    *pair(
        "tqdm: exit after a child was killed (tqdm/tqdm#1751)",
        "lock-held",
        "which no live process is seen to hold",
        "tqdm==4.67.1",
        """
        from tqdm import tqdm
        tqdm.monitor_interval = 1
        def summarize(epoch):
            with tqdm.external_write_mode():
                time.sleep(0.8)  # culprit
                print("epoch", epoch, flush=True)
        ready()
        for epoch in range(10_000):
            for batch in tqdm(range(10)):
                time.sleep(0.02)
            child = mp.Process(target=summarize, args=(epoch,))
            child.start()
            child.join(0.5)
            if child.is_alive():
                child.kill(); child.join()
                break
        time.sleep(2)  # saving
        """,
        ("child.join(0.5)", "child.join()"),
        settle=4,
    ),
    # Cause: the database stopped answering with the connection still open, and the query has no
    # timeout. The wait is inside libpq.
    # Name: the main thread, waiting for a reply on its connection to the database.
    # Fix: get the server going again, and give queries a deadline on the client's side.
    *pair(
        "sqlalchemy: the database stops mid-connection (sqlalchemy/sqlalchemy#7847)",
        "network-wait",
        "PQgetResult",
        "sqlalchemy==1.4.32 psycopg2-binary==2.9.10",
        """
        import struct, sqlalchemy
        ANSWERS = {
            b"version()": b"PostgreSQL 14.2", b"current_schema": b"public",
            b"isolation": b"read committed", b"conforming": b"on", b"count": b"7",
        }
        SETTINGS = [
            b"client_encoding\\0UTF8", b"DateStyle\\0ISO", b"server_version\\0" b"14.2",
            b"standard_conforming_strings\\0on",
        ]
        class Postgres(socketserver.StreamRequestHandler):
            def say(self, kind, body):
                self.wfile.write(kind + struct.pack("!i", len(body) + 4) + body)
            def hear(self):
                return self.rfile.read(int.from_bytes(self.rfile.read(4), "big") - 4)
            def handle(self):
                self.hear()
                self.say(b"R", bytes(4))
                for setting in SETTINGS:
                    self.say(b"S", setting + b"\\0")
                self.say(b"Z", b"I")
                counts = 0
                while self.rfile.read(1) == b"Q":
                    query = self.hear()
                    counts += b"count" in query
                    if counts == 3:
                        os.kill(os.getpid(), signal.SIGSTOP)
                    if query.lower().startswith((b"select", b"show")):
                        column = struct.pack("!ihihih", 0, 0, 25, -1, -1, 0)
                        self.say(b"T", b"\\0\\1value\\0" + column)
                    for value in [ANSWERS[word] for word in ANSWERS if word in query]:
                        self.say(b"D", struct.pack("!hi", 1, len(value)) + value)
                    self.say(b"C", b"SELECT 1\\0")
                    self.say(b"Z", b"I")
        engine = sqlalchemy.create_engine(
            f"postgresql://job@127.0.0.1:{mock(Postgres)}/shop?sslmode=disable&gssencmode=disable"
        )
        orders = sqlalchemy.text("select count(*) from orders")
        with engine.connect() as connection:
            ready()
            for step in range(100_000):
                total = connection.execute(orders).scalar()  # culprit
                print(step, total, flush=True)
                time.sleep(0.1)
        """,
        ("counts == 3", "False"),
        settle=1.5,
        **SERVED,
    ),
    # Cause: the collector runs PubSub.__del__ while the pool makes a connection under its lock,
    # and the finalizer takes the same lock to give a connection back.
    # Name: the main thread, waiting for the pool's lock that it holds itself.
    # Fix: close each PubSub, or use a version whose pool has a reentrant lock.
    *pair(
        "redis: subscribing while old subscribers are collected (redis/redis-py#2883)",
        "lock-deadlock",
        "PubSub.__del__",
        "redis==4.5.5",
        """
        import random, redis
        class Server(socketserver.StreamRequestHandler):
            def handle(self):
                while head := self.rfile.readline():
                    words = [self.rfile.readline() for _ in range(2 * int(head[1:]))]
                    self.wfile.write(b"*3\\r\\n" + b"".join(words) + b":1\\r\\n")
        class Listener:
            def __init__(self, client):
                self.events = client.pubsub()
                self.events.subscribe(done=self.on_done)  # culprit
                self.events.get_message(timeout=1)
            def on_done(self, message):
                print(message)
        port, results = mock(Server), []
        random.seed(0)
        ready()
        for batch in range(100_000):
            client = redis.Redis("127.0.0.1", port)
            for task in range(20):
                listener = Listener(client)
                results.append([[] for _ in range(random.randrange(200))])
                del listener
            results.clear()
            print(batch, flush=True)
            time.sleep(0.05)
        """,
        ("del listener", "listener.events.close()"),
        settle=10,
        **SERVED,
    ),
    # Cause: with unscaled features the polynomial kernel's values are huge, libsvm's solver
    # never converges, and max_iter has no limit by default.
    # Name: the main thread, spinning in native code under fit.
    # Fix: scale the features, or set max_iter.
    *pair(
        "scikit-learn: a polynomial SVC on unscaled data (scikit-learn/scikit-learn#4648)",
        NO_CAUSE,
        "BaseLibSVM.fit > BaseLibSVM._dense_fit",
        "scikit-learn==1.5.2",
        """
        import numpy as np
        from sklearn.preprocessing import scale
        from sklearn.svm import SVC
        random = np.random.default_rng(0)
        ready()
        for fold in range(100_000):
            rooms, prices = random.integers(1, 6, 40), random.integers(99_000, 101_000, 40)
            features = np.column_stack([rooms, prices]).astype(float)
            model = SVC(kernel="poly", degree=2, gamma="auto")
            model.fit(features, rooms > 2)  # culprit
            print(fold, model.n_iter_, flush=True)
            time.sleep(0.1)
        """,
        ("fit(features,", "fit(scale(features),"),
        settle=3,
    ),
    # Cause: a streamed redirect is never given back to the pool, so a blocking pool runs dry.
    # Name: the main thread, waiting for a pooled connection that nobody will release.
    # Fix: urllib3 1.25.9 drains and releases the redirect.
    *pair(
        "urllib3: streamed downloads behind a redirect (urllib3/urllib3#1808)",
        "pool-exhausted",
        "urllib3 1.25.8 itself loses them",
        "urllib3==1.25.8",
        """
        import http.server, shutil, urllib3
        class Files(http.server.BaseHTTPRequestHandler):
            protocol_version = "HTTP/1.1"
            def do_GET(self):
                self.send_response(301 if self.path.startswith("/old") else 200)
                self.send_header("Location", self.path.replace("old", "new"))
                self.send_header("Content-Length", "1000")
                self.end_headers()
                self.wfile.write(bytes(1000))
            def log_message(self, *_):
                pass
        site = f"http://127.0.0.1:{mock(Files)}"
        pool = urllib3.PoolManager(maxsize=3, block=True)
        ready()
        for part in range(100_000):
            reply = pool.request("GET", f"{site}/old/{part}", preload_content=False)  # culprit
            with open("part", "wb") as file:
                shutil.copyfileobj(reply, file)
            reply.release_conn()
            print(part, flush=True)
            time.sleep(0.1)
        """,
        fixed="urllib3==1.25.9",
        settle=2,
        **SERVED,
    ),
    # Cause: h5py holds its global lock while it reads the zarr array, which waits for zarr's I/O
    # thread. There the collector runs a finalizer that closes an HDF5 file, under the same lock.
    # Name: the cycle between the main thread and zarr's I/O thread.
    # Fix: read the array before handing it to h5py, and close files without a finalizer.
    *pair(
        "zarr: copying an array into HDF5 (hdmf-dev/hdmf-zarr#362)",
        "lock-deadlock",
        "Notes.__del__",
        "zarr==3.1.3 h5py==3.14.0",
        """
        import h5py, numpy as np, zarr
        class Notes:
            def __init__(self, name):
                self.file = h5py.File(name, "w", driver="core", backing_store=False)
                self.sections = {"root": self}
            def __del__(self):
                self.file.close()  # culprit
        signal_trace = zarr.create_array({}, shape=4000, chunks=10, dtype="f4")
        signal_trace[:] = np.linspace(1, 2, 4000)
        ready()
        for run in range(100_000):
            with h5py.File("export.h5", "w") as export:
                copy = export.create_dataset("trace", 4000, "f4")
                Notes(f"notes{run}").file.attrs["run"] = run
                copy[:] = signal_trace  # culprit
            print(run, flush=True)
            time.sleep(0.2)
        """,
        ("copy[:] = signal_trace", "copy[:] = signal_trace[:]"),
        settle=4,
    ),
    # Cause: a signal's handler counts an event while the code that it interrupted holds the one
    # lock that all metrics share in multiprocess mode.
    # Name: the main thread, in the handler, waiting for a lock that it holds itself.
    # Fix: only note the event in the handler, and count it afterwards.
    *pair(
        "prometheus-client: counting in a signal handler (prometheus/client_python#1076)",
        "lock-deadlock",
        "do not call it from a signal's handler",
        "prometheus-client==0.20.0",
        """
        os.environ["PROMETHEUS_MULTIPROC_DIR"] = "."
        from prometheus_client import Counter
        rows, exits = Counter("rows", "Rows seen"), Counter("exits", "Helpers that ended")
        ended = []
        def on_child(*_):
            exits.inc()  # culprit
        signal.signal(signal.SIGCHLD, on_child)
        ready()
        for batch in range(100_000):
            helper = subprocess.Popen(["sleep", "0.01"])
            for row in range(20_000):
                rows.inc()
            helper.wait()
            while ended:
                exits.inc(ended.pop())
            print(batch, flush=True)
            time.sleep(0.1)
        """,
        ("exits.inc()", "ended.append(1)"),
        settle=6,
    ),
    # Cause: the SDK calls gauges' callbacks under its own lock, and the callback takes the
    # recorder's. Registering a gauge takes the two in the other order.
    # Name: the cycle between the main thread and the SDK's exporting thread.
    # Fix: create the gauge outside the recorder's lock.
    *pair(
        "opentelemetry-sdk: adding a gauge during an export (ray-project/ray#64946)",
        "lock-deadlock",
        "do not hold `guard`",
        "opentelemetry-sdk==1.39.1",
        """
        from opentelemetry.metrics import Observation
        from opentelemetry.sdk.metrics import MeterProvider, export
        exporter = export.ConsoleMetricExporter(out=open(os.devnull, "w"), formatter=lambda _: "")
        reader = export.PeriodicExportingMetricReader(exporter, export_interval_millis=500)
        meter = MeterProvider([reader]).get_meter("job")
        guard, latest = Lock(), {}
        def describe(name):
            time.sleep(0.1)  # looking it up
            return f"The depth of {name}"
        def record(name, value):
            def observe(options):
                with guard:  # culprit
                    return [Observation(latest[name])]
            with guard:
                is_new, latest[name] = name not in latest, value
                if is_new:
                    meter.create_observable_gauge(name, [observe], "1", describe(name))  # culprit
        ready()
        for step in range(100_000):
            record(f"queue{step % 100}", step)
            print(step, flush=True)
            time.sleep(0.03)
        """,
        ("        if is_new:\n            meter", "    if is_new:\n        meter"),
        settle=4,
    ),
    # Cause: a worker was killed while it sent a result, under the lock of the workers' channel.
    # The other workers wait for that lock, and no task is run again.
    # Name: the workers, and the lock whose holder is dead. The nearest user's line is the waiter's.
    # Fix: keep workers from being killed there, or have the pool break when it happens.
    *pair(
        "pebble: a worker is killed as it sends a result (noxdafox/pebble#163)",
        "lock-held",
        "writer_mutex`, which no live process is seen to hold",
        "pebble==5.2.0",
        """
        import pebble
        class Scores:
            def __init__(self, shard):
                self.shard = shard
            def __getstate__(self):
                if self.shard == 5:
                    os.kill(os.getpid(), signal.SIGKILL)  # as for want of memory
                return vars(self)
        def score(shard):
            time.sleep(0.1)
            return Scores(shard)
        with pebble.ProcessPool(2, context=mp) as pool:
            ready()
            for shard in range(100_000):
                try:
                    scores = pool.schedule(score, [shard]).result()  # culprit
                    print(scores.shard, flush=True)
                except pebble.ProcessExpired:
                    print(shard, "skipped", flush=True)
        """,
        ("self.shard == 5", "False"),
        settle=3,
    ),
    # Cause: a worker was forked while the display's thread held its lock to draw. The worker's
    # warning goes through the display, whose lock nobody in that process will release.
    # Name: the worker, at its warning, and the lock that it inherited.
    # Fix: do not fork while a thread draws.
    *pair(
        "rich: a forked worker warns under a progress bar (Textualize/rich#2046)",
        "fork-inherited-lock",
        "held at the fork",
        "rich==11.2.0",
        """
        import warnings
        from rich.console import Console
        from rich.progress import Progress
        def convert(number):
            warnings.warn(f"image {number} has no alpha channel")  # culprit
        terminal = Console(force_terminal=True, width=80, height=50)
        with Progress(console=terminal, auto_refresh=True) as progress:
            bars = [progress.add_task(f"shard {n}", total=10_000) for n in range(30)]
            ready()
            for number in range(100_000):
                worker = mp.Process(target=convert, args=(number,))
                worker.start()
                worker.join()
                progress.update(bars[number % 30], advance=1)
                time.sleep(0.03)
        """,
        ("auto_refresh=True", "auto_refresh=False"),
        ("advance=1", "advance=1, refresh=True"),
        settle=15,
    ),
    # Cause: a command fails under the PubSub's lock. The retry reconnects and subscribes again,
    # which takes the same lock.
    # Name: the main thread, waiting for a lock that it holds itself.
    # Fix: a version without that lock, or with a reentrant one.
    *pair(
        "redis: unsubscribing after the connection broke (redis/redis-py#3640)",
        "lock-deadlock",
        "takes its own lock twice",
        "redis==5.3.0",
        """
        import struct, redis
        from redis.backoff import ConstantBackoff
        from redis.retry import Retry
        class Server(socketserver.StreamRequestHandler):
            lifetimes = [7]  # in commands: only the first connection breaks
            def handle(self):
                for command in range(self.lifetimes.pop() if self.lifetimes else 10**9):
                    if not (head := self.rfile.readline()):
                        return
                    words = [self.rfile.readline() for _ in range(2 * int(head[1:]))]
                    reply = b"*3\\r\\n" + b"".join(words).lower() + b":1\\r\\n"
                    self.wfile.write(b"+OK\\r\\n" if b"CLIENT" in words[1] else reply)
                time.sleep(0.05)
                reset = struct.pack("ii", 1, 0)
                self.request.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, reset)
                self.request.close()
        client = redis.Redis(
            "127.0.0.1", mock(Server), retry=Retry(ConstantBackoff(0.1), 3),
            retry_on_error=[redis.ConnectionError],
        )
        events = client.pubsub()
        ready()
        for job in range(100_000):
            events.psubscribe(f"job{job}.*")
            events.get_message(timeout=1)
            time.sleep(0.2)
            events.punsubscribe(f"job{job}.*")  # culprit
            while events.get_message(timeout=0.02):
                pass
            print(job, flush=True)
        """,
        fixed="redis==5.2.1",
        settle=2,
        **SERVED,
    ),
    # Cause: the middleware has consumed the request's body, so the endpoint's task waits for a
    # body that will not come again. The client is its victim.
    # Name: the endpoint's task, waiting to receive.
    # Fix: Starlette 0.28 replays a body that a middleware has read.
    *pair(
        "starlette: a middleware reads the body first (Kludex/starlette#847)",
        NO_CAUSE,
        "Request.json",
        "starlette==0.27.0 uvicorn==0.23.2 anyio==3.7.1",
        """
        import urllib.request, uvicorn
        from starlette.applications import Starlette
        from starlette.middleware.base import BaseHTTPMiddleware
        from starlette.responses import JSONResponse
        from starlette.routing import Route
        async def audit(request, call_next):
            print("received", await request.body(), flush=True)
            return await call_next(request)
        async def predict(request):
            numbers = await request.json()  # culprit
            return JSONResponse(sum(numbers))
        app = Starlette(routes=[Route("/", predict, methods=["POST"])])
        app.add_middleware(BaseHTTPMiddleware, dispatch=audit)
        server = uvicorn.Server(uvicorn.Config(app, "127.0.0.1", 8000, log_level="warning"))
        Thread(target=server.run, daemon=True).start()
        while not server.started:
            time.sleep(0.05)
        client = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        ready()
        for step in range(100_000):
            with client.open("http://127.0.0.1:8000", b"[%d, 1]" % step) as reply:
                print(reply.read(), flush=True)
            time.sleep(0.1)
        """,
        fixed="starlette==0.28.0 uvicorn==0.23.2 anyio==3.7.1",
        is_alone=True,
        settle=1,
    ),
    # Cause: publish holds the lock of outgoing messages and wants the callbacks' lock. The network
    # thread holds that one during on_message, which publishes too.
    # Name: the cycle between the main thread and the network thread.
    # Fix: version 1.6 does not hold the callbacks' lock during a callback.
    *pair(
        "paho-mqtt: publishing from a callback and a thread (eclipse-paho/paho.mqtt.python#354)",
        "lock-deadlock",
        "is locked during its callback",
        "paho-mqtt==1.5.0",
        """
        import paho.mqtt.client as mqtt
        class Broker(socketserver.StreamRequestHandler):
            def handle(self):
                while head := self.rfile.read(2):
                    kind, body = head[0] >> 4, self.rfile.read(head[1])
                    if kind == 1:  # CONNECT
                        self.wfile.write(b"\\x20\\2\\0\\0")
                    elif kind == 3:  # PUBLISH
                        self.wfile.write(b"\\x40\\2" + body[2 + body[1]:][:2])
                        if b"status5" in body:
                            self.wfile.write(b"\\x30\\6\\0\\4work")
        def on_message(client, userdata, message):
            time.sleep(0.3)  # working
            client.publish("result", "done", qos=1)  # culprit
        client = mqtt.Client()
        client.on_message = on_message
        client.connect("127.0.0.1", mock(Broker), keepalive=3600)
        client.loop_start()
        ready()
        for step in range(100_000):
            client.publish(f"status{step % 10}", step, qos=1)  # culprit
            print(step, flush=True)
            time.sleep(0.1)
        """,
        fixed="paho-mqtt==1.6.1",
        settle=2,
        **SERVED,
    ),
]
