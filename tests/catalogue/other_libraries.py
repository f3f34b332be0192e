"""A third set of hangs like those of `libraries`, also scored before any rule had seen them."""

from catalogue.case import NO_CAUSE
from catalogue.more_libraries import SERVED, pair

CASES = [
    # Cause: when whole batches on the right are older than every row on the left, the join's
    # thread skips only one of them for each wake-up, and then waits for a wake-up that never comes.
    # Name: the main thread, waiting in native code under join_asof, with Arrow's threads idle.
    # Fix: pyarrow 21 skips all such batches at once.
    *pair(
        "pyarrow: an as-of join with much older rows (apache/arrow#46224)",
        "no-progress",
        "arrow::FutureImpl::Wait",
        "pyarrow==19.0.1 numpy==2.2.4",
        """
        import numpy as np, pyarrow as pa
        ticks = np.arange(200_000)
        quotes = pa.table({"time": ticks, "symbol": ticks * 0, "price": ticks / 7})
        ready()
        for day in range(100_000):
            times = np.arange(100) + 190_000 + day % 1000
            trades = pa.table({"time": times, "symbol": times * 0})
            priced = trades.join_asof(quotes, on="time", by="symbol", tolerance=60)  # culprit
            print(day, priced.num_rows, flush=True)
            time.sleep(0.02)
        """,
        fixed="pyarrow==21.0.0 numpy==2.2.4",
        settle=4,
    ),
    # Cause: with no task to dispatch, nothing clears the flag that says more tasks may come, so
    # Parallel polls for a result for ever.
    # Name: the main thread, in Parallel's polling loop, with its workers idle.
    # Fix: joblib 0.9.4, or skip an empty batch.
    *pair(
        "joblib: a parallel loop over an empty batch (joblib/joblib#292)",
        NO_CAUSE,
        "Parallel.retrieve",
        "joblib==0.9.3",
        """
        from joblib import Parallel, delayed
        def checksum(name):
            return sum(name.encode())
        ready()
        for hour in range(100_000):
            names = [f"upload{hour}-{n}" for n in range((hour + 2) % 5)]
            sums = Parallel(n_jobs=2)(delayed(checksum)(name) for name in names)  # culprit
            print(hour, sums, flush=True)
            time.sleep(0.1)
        """,
        fixed="joblib==0.9.4",
        settle=2,
    ),
    # Cause: one download's connection goes silent in the middle of the body, and the session has
    # time limits only for connecting.
    # Name: that download's task, and the handler that it waits for, since the mock can be read.
    # Fix: set sock_read, and try again.
    *pair(
        "aiohttp: one of many downloads goes silent (treeverse/dvc#7460)",
        "no-answer",
        "an answer from",
        "aiohttp==3.8.3",
        """
        import asyncio, http.server, aiohttp
        class Store(http.server.BaseHTTPRequestHandler):
            protocol_version = "HTTP/1.1"
            def do_GET(self):
                self.send_response(200)
                self.send_header("Content-Length", "8000")
                self.end_headers()
                self.wfile.write(bytes(4000))
                if self.path == "/3/2":
                    Event().wait()  # culprit
                self.wfile.write(bytes(4000))
            def log_message(self, *_):
                pass
        remote = f"http://127.0.0.1:{mock(Store)}"
        async def download(session, name):
            async with session.get(f"{remote}/{name}") as reply:
                return len(await reply.read())
        async def pull():
            limits = aiohttp.ClientTimeout(total=None, connect=60, sock_connect=60)
            async with aiohttp.ClientSession(timeout=limits) as session:
                ready()
                for folder in range(100_000):
                    files = [download(session, f"{folder}/{n}") for n in range(4)]
                    print(folder, sum(await asyncio.gather(*files)), flush=True)
                    await asyncio.sleep(0.1)
        asyncio.run(pull())
        """,
        ('self.path == "/3/2"', "False"),
        settle=2,
        **SERVED,
    ),
    # Cause: a page's content ends in a comment with no line end, and the parser goes on reading
    # past the end of the stream in search of one.
    # Name: the main thread, spinning in Python code under extract_text.
    # Fix: pypdf 3.9.0 stops at the end of the stream.
    *pair(
        "pypdf: text of a page that ends in a comment (py-pdf/pypdf#1825)",
        NO_CAUSE,
        "ContentStream.__parse_content_stream",
        "pypdf==3.8.1",
        """
        from pypdf import PdfReader, PdfWriter
        from pypdf.generic import DecodedStreamObject, NameObject
        for number in range(5):
            writer, content = PdfWriter(), DecodedStreamObject()
            content.set_data(b"BT (Notice) Tj ET\\n" + b"% scanned" * (number == 3))
            writer.add_blank_page(612, 792)
            writer.pages[0][NameObject("/Contents")] = writer._add_object(content)
            writer.write(f"notice{number}.pdf")
        ready()
        for step in range(100_000):
            for page in PdfReader(f"notice{step % 5}.pdf").pages:
                text = page.extract_text()  # culprit
                print(step, len(text), flush=True)
            time.sleep(0.1)
        """,
        fixed="pypdf==3.9.0",
        settle=2,
    ),
    # Cause: the observer calls handlers under its own lock, and the handler takes the registry's.
    # Changing the watches takes the two in the other order.
    # Name: the cycle between the main thread and the observer's thread.
    # Fix: change the watches outside the registry's lock.
    *pair(
        "watchdog: changing watches while events arrive (agent0ai/agent-zero#1621)",
        "lock-deadlock",
        "do not hold `guard` while calling watchdog",
        "watchdog==6.0.0",
        """
        from pathlib import Path
        from watchdog.events import FileSystemEventHandler
        from watchdog.observers import Observer
        guard, plugins, changed = Lock(), {}, set()
        class Reloader(FileSystemEventHandler):
            def on_modified(self, event):
                with guard:  # culprit
                    changed.add(plugins.get(event.src_path))
        def register(path):
            with guard:
                path.write_text("enabled = true")
                plugins[str(path)] = path.stem
                time.sleep(0.05)  # loading it
                observer.unschedule_all()  # culprit
                observer.schedule(Reloader(), "plugins")
        os.makedirs("plugins", exist_ok=True)
        observer = Observer()
        observer.start()
        ready()
        for step in range(100_000):
            register(Path("plugins", f"plugin{step % 20}.toml"))
            print(step, len(changed), flush=True)
            time.sleep(0.1)
        """,
        ("        observer.", "    observer."),
        settle=2,
    ),
    # Cause: the parent's compute made dask's shared thread pool. A forked worker inherits the pool
    # without its threads, so nothing runs the tasks that it submits.
    # Name: the forked workers, waiting in compute for threads that the fork did not copy.
    # Fix: compute without threads in the workers, or spawn them.
    *pair(
        "dask: computing before and inside a process pool (dask/dask#8218)",
        "fork-inherited-lock",
        "which runs only in the parent",
        "dask==2021.9.1 numpy==1.23.5",
        """
        import dask.array as da
        def anomaly(year):
            field = da.ones((400, 400), chunks=100) * year
            return (field - field.mean()).std().compute()  # culprit
        baseline = da.ones((2000, 2000), chunks=200).std().compute()
        with mp.Pool(2) as pool:
            ready()
            for decade in range(100_000):
                print(decade, pool.map(anomaly, range(decade, decade + 4)), flush=True)
                time.sleep(0.1)
        """,
        ("compute()  # culprit", 'compute(scheduler="synchronous")'),
        settle=2,
    ),
    # Cause: the feed stops sending with the connection still open, and recv has no timeout.
    # Name: the main thread, waiting for data on its connection to the feed.
    # Fix: set a timeout or send pings, and connect again.
    *pair(
        "websocket-client: a feed goes quiet (websocket-client/websocket-client#565)",
        "network-wait",
        "WebSocket.recv",
        "websocket-client==0.56.0",
        """
        import base64, hashlib, http.server, websocket
        class Feed(http.server.BaseHTTPRequestHandler):
            protocol_version = "HTTP/1.1"
            def do_GET(self):
                key = self.headers["Sec-WebSocket-Key"] + "258EAFA5-E914-47DA-95CA-C5AB0DC85B11"
                proof = base64.b64encode(hashlib.sha1(key.encode()).digest()).decode()
                self.send_response(101)
                self.send_header("Upgrade", "websocket")
                self.send_header("Connection", "Upgrade")
                self.send_header("Sec-WebSocket-Accept", proof)
                self.end_headers()
                for tick in range(8):
                    self.wfile.write(b"\\x81\\6%06d" % tick)
                    time.sleep(0.1)
                self.rfile.read()
        feed = websocket.create_connection(f"ws://127.0.0.1:{mock(Feed)}/prices")
        ready()
        while True:
            price = feed.recv()  # culprit
            print(price, flush=True)
        """,
        ("range(8)", "range(100_000)"),
        settle=2,
        **SERVED,
    ),
    # Cause: the connection times out, and recv's error leaves the library with the connection's
    # lock still held. The next poll takes the same lock.
    # Name: the main thread, waiting for a lock that it took itself and never released.
    # Fix: release the lock on any error, or make a new consumer after one.
    *pair(
        "kafka-python: polling again after a connection timed out (dpkp/kafka-python#1817)",
        "lock-held",
        "BrokerConnection.send_pending_requests",
        "kafka-python==1.4.6",
        """
        import ctypes, struct
        from kafka import KafkaConsumer, TopicPartition
        from kafka.protocol.fetch import FetchResponse
        from kafka.protocol.metadata import MetadataResponse
        class Broker(socketserver.StreamRequestHandler):
            fetches = []
            def vanish(self):  # a filter on this socket drops all that reaches it
                drop = ctypes.create_string_buffer(struct.pack("HBBI", 6, 0, 0, 0))
                program = struct.pack("HP", 1, ctypes.addressof(drop))
                self.request.setsockopt(socket.SOL_SOCKET, 26, program)
                Event().wait()
            def handle(self):
                while request := self.rfile.read(int.from_bytes(self.rfile.read(4), "big")):
                    if request[1] == 3:
                        brokers = [(0, *self.server.server_address)]
                        reply = MetadataResponse[0](brokers, [(0, "orders", [(0, 0, 0, [0], [0])])])
                    else:
                        self.fetches.append(time.sleep(0.1))
                        if len(self.fetches) == 4:
                            self.vanish()
                        reply = FetchResponse[1](0, [("orders", [(0, 0, 0, b"")])])
                    body = request[4:8] + reply.encode()
                    self.wfile.write(struct.pack("!i", len(body)) + body)
        probes = socket.TCP_KEEPIDLE, socket.TCP_KEEPINTVL, socket.TCP_KEEPCNT
        keepalive = [(socket.IPPROTO_TCP, option, 1) for option in probes]
        consumer = KafkaConsumer(
            bootstrap_servers=f"127.0.0.1:{mock(Broker)}", api_version=(0, 9),
            socket_options=[(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1), *keepalive],
        )
        orders = TopicPartition("orders", 0)
        consumer.assign([orders])
        consumer.seek(orders, 0)
        ready()
        for step in range(100_000):
            try:
                records = consumer.poll(200)  # culprit
                print(step, len(records), flush=True)
            except OSError as error:
                print(step, error, flush=True)
        """,
        ("len(self.fetches) == 4", "False"),
        settle=5,
        **SERVED,
    ),
    # Cause: the first connection's transaction is still open and has the table locked. The same
    # thread drops the table on a second connection, so the server waits for the first to commit.
    # Name: the main thread, waiting in libpq for the database, which waits for that same thread.
    # Fix: commit on the first connection before using the second.
    *pair(
        "psycopg2: two connections and one uncommitted table (psycopg/psycopg2#1654)",
        "network-wait",
        "PQexec",
        "psycopg2-binary==2.9.9",
        """
        import struct, psycopg2
        class Postgres(socketserver.StreamRequestHandler):
            table = Lock()  # held from a transaction's first statement to its end
            def say(self, kind, body):
                self.wfile.write(kind + struct.pack("!i", len(body) + 4) + body)
            def hear(self):
                return self.rfile.read(int.from_bytes(self.rfile.read(4), "big") - 4)
            def handle(self):
                self.hear()
                self.say(b"R", bytes(4))
                self.say(b"S", b"client_encoding\\0UTF8\\0")
                self.say(b"S", b"DateStyle\\0ISO\\0")
                self.say(b"Z", b"I")
                while self.rfile.read(1) == b"Q":
                    verb = self.hear().rstrip(b"\\0").split()[0].upper()
                    if verb == b"COMMIT":
                        self.table.release()
                    elif verb != b"BEGIN":
                        self.table.acquire()
                    self.say(b"C", verb + b"\\0")
                    self.say(b"Z", b"I" if verb == b"COMMIT" else b"T")
        address = f"host=127.0.0.1 port={mock(Postgres)} user=job sslmode=disable"
        loader, cleaner = (psycopg2.connect(address, gssencmode="disable") for _ in range(2))
        ready()
        for day in range(100_000):
            loader.cursor().execute("create table staging as select * from visits")
            if day % 4 != 3:
                loader.commit()
            cleaner.cursor().execute("drop table if exists staging")  # culprit
            cleaner.commit()
            print(day, flush=True)
            time.sleep(0.1)
        """,
        ("day % 4 != 3", "True"),
        settle=3,
        **SERVED,
    ),
    # Cause: git has ended, but a process that its ssh left in the background still has git's
    # standard error open, and the library reads that pipe to its end. The report shows the open
    # pipe, and its holder is our inference. A script stands for ssh.
    # Name: the main thread, reading a pipe that only the leftover process keeps open.
    # Fix: detach that process's standard error, or turn off ssh's ControlPersist.
    *pair(
        "gitpython: a pull over ssh that leaves a master (gitpython-developers/GitPython#1498)",
        "pipe-held-open",
        "behind with the pipe",
        "gitpython==3.1.27",
        """
        from pathlib import Path
        import git
        here, author = Path.cwd(), git.Actor("job", "job@localhost")
        ssh = here / "ssh"
        ssh.write_text(
            "#!/bin/sh\\n"
            "if mkdir master 2>/dev/null; then sleep 100000 </dev/null >/dev/null & fi\\n"
            'exec sh -c "$2"\\n'
        )
        ssh.chmod(0o755)
        origin = git.Repo.init("origin")
        origin.index.commit("Start", author=author, committer=author)
        configs = origin.clone(here / "configs")
        configs.remote().set_url(f"localhost:{here}/origin")
        configs.git.update_environment(GIT_SSH_COMMAND=str(ssh), GIT_SSH_VARIANT="simple")
        ready()
        for step in range(100_000):
            summary = configs.git.pull("--ff-only")  # culprit
            print(step, summary, flush=True)
            time.sleep(0.2)
        """,
        (">/dev/null & fi", ">/dev/null 2>&1 & fi"),
        is_alone=True,
        settle=2,
    ),
    # Cause: freeing a decoder waits for its frame threads with the GIL held, while one of them
    # needs the GIL to pass a log message to Python.
    # Name: the main thread, which holds the GIL and waits in native code for the decoder's threads.
    # Fix: leave FFmpeg's logging out of Python, or decode without frame threads.
    *pair(
        "av: leaving a threaded decoder early (PyAV-Org/PyAV#1849)",
        "gil-held",
        "CodecContext.__dealloc__",
        "av==14.2.0 numpy==2.2.4",
        """
        import av, numpy as np
        with av.open("clip.mp4", "w") as clip:
            video = clip.add_stream("h264", 25, {"preset": "ultrafast"})
            for shade in range(30):
                noise = np.random.default_rng(shade).integers(0, 255, (480, 640, 3), "u1")
                clip.mux(video.encode(av.VideoFrame.from_ndarray(noise)))
            clip.mux(video.encode())
        av.logging.set_level(av.logging.ERROR)  # as importing torchvision does
        def thumbnail(path):
            with av.open(path) as clip:  # culprit
                clip.streams.video[0].thread_type = "AUTO"
                for frame in clip.decode(video=0):
                    return frame.width
        ready()
        for step in range(100_000):
            width = thumbnail("clip.mp4")
            print(step, width, flush=True)
            time.sleep(0.05)
        """,
        ('"AUTO"', '"NONE"'),
        settle=5,
    ),
    # Cause: the sentence splitter's regular expression takes time quadratic in the length of a
    # word, which is hours for one of nearly a million letters.
    # Name: the main thread, spinning in the regular expression engine with the GIL held.
    # Fix: NLTK 3.6.7, or a limit on the length of words.
    *pair(
        "nltk: splitting a vandalized article into sentences (nltk/nltk#2866)",
        NO_CAUSE,
        "PunktSentenceTokenizer",
        "nltk==3.6.5",
        """
        from nltk.tokenize import PunktSentenceTokenizer
        articles = ["A spiral is a curve. It winds around a point."] * 5
        articles[3] = "A spiral is so c" + "o" * 900_000 + "l"
        splitter = PunktSentenceTokenizer()
        ready()
        for step in range(100_000):
            sentences = splitter.tokenize(articles[step % 5])  # culprit
            print(step, len(sentences), flush=True)
            time.sleep(0.1)
        """,
        fixed="nltk==3.6.7",
        settle=2,
    ),
    # Cause: the main thread holds a failed command's wait lock while it joins the command's thread.
    # Sentry reports that thread's error with the repr of its variables, and the command's repr
    # waits for the command, under the same lock.
    # Name: the cycle between the main thread and sh's background thread, which has no user's line.
    # Fix: keep the error out of that thread with _bg_exc=False, or report it without variables.
    *pair(
        "sh: a failing pipeline with error reporting on (amoffat/sh#553)",
        "lock-deadlock",
        "the wait is inside sh 1.14.1",
        "sentry-sdk==0.19.5 sh==1.14.1",
        """
        import http.server, sentry_sdk, sh
        class Collector(http.server.BaseHTTPRequestHandler):
            def do_POST(self):
                self.rfile.read(int(self.headers["Content-Length"]))
                self.send_response(200)
                self.end_headers()
            def log_message(self, *_):
                pass
        sentry_sdk.init(f"http://mock@127.0.0.1:{mock(Collector)}/1")
        ready()
        for day in range(100_000):
            with open("events", "w") as events:
                events.write("logout\\n" if day % 4 == 3 else "login\\n")
            try:
                logins = sh.wc(sh.grep("login", "events", _piped=True), "-l")  # culprit
                print(day, int(logins), flush=True)
            except sh.ErrorReturnCode_1:
                print(day, "no logins", flush=True)
            time.sleep(0.1)
        """,
        ("_piped=True", "_piped=True, _bg_exc=False"),
        settle=3,
        **SERVED,
    ),
    # Cause: the broker is short of disk space, so it blocks the publisher and stops reading from
    # it. Closing waits for the broker's answer, and a blocked connection has no timeout by default.
    # Name: the main thread, polling in close for a reply on its connection to the broker.
    # Fix: free space on the broker, and set blocked_connection_timeout.
    *pair(
        "pika: closing a connection that the broker has blocked (pika/pika#764)",
        NO_CAUSE,
        "BlockingConnection.close",
        "pika==1.3.2",
        """
        import pika
        from pika.spec import Basic, Channel, Connection
        class Broker(socketserver.StreamRequestHandler):
            stored = []
            answers = {
                Connection.StartOk: Connection.Tune(2047, 131072, 60),
                Connection.Open: Connection.OpenOk(), Connection.Close: Connection.CloseOk(),
                Channel.Open: Channel.OpenOk(), Channel.Close: Channel.CloseOk(),
            }
            def say(self, channel, method):
                self.wfile.write(pika.frame.Method(channel, method).marshal())
            def handle(self):
                self.rfile.read(8)
                self.say(0, Connection.Start(server_properties={}))
                while head := self.rfile.read(7):
                    rest = self.rfile.read(int.from_bytes(head[3:], "big") + 1)
                    _, frame = pika.frame.decode_frame(head + rest)
                    kind = type(getattr(frame, "method", None))
                    if kind in self.answers:
                        self.say(frame.channel_number, self.answers[kind])
                    elif kind is Basic.Publish:
                        self.stored.append(frame)
                        if len(self.stored) > 3:
                            self.block()
            def block(self):
                self.say(0, Connection.Blocked("low on disk"))
                while True:
                    time.sleep(30)
                    self.wfile.write(pika.frame.Heartbeat().marshal())
        broker = pika.ConnectionParameters("127.0.0.1", mock(Broker))
        ready()
        for step in range(100_000):
            connection = pika.BlockingConnection(broker)
            connection.channel().basic_publish("", "results", f"step {step}")
            connection.close()  # culprit
            print(step, flush=True)
            time.sleep(0.1)
        """,
        ("len(self.stored) > 3", "False"),
        settle=2,
        **SERVED,
    ),
    # Cause: the forked actor inherits the event writer's bounded queue without the thread that
    # empties it, so it blocks once the queue is full.
    # Name: the actor, waiting for room in a queue whose reader the fork did not copy.
    # Fix: make the writer in the process that uses it, or send the records to the parent.
    *pair(
        "tensorboard: a forked actor logs to its parent's writer (pfnet/pfrl#88)",
        "fork-inherited-lock",
        "_AsyncWriter._worker",
        "tensorboard==2.18.0",
        """
        from tensorboard.summary import Writer
        writer = Writer("runs")
        def act():
            for episode in range(100_000):
                time.sleep(0.05)  # playing
                writer.add_scalar("reward", episode % 7, episode)  # culprit
                print(episode, flush=True)
        actor = mp.Process(target=act)
        actor.start()
        ready()
        actor.join()
        """,
        ("def act():\n", 'def act():\n    writer = Writer("runs/actor")\n'),
        settle=3,
    ),
]
