"""Stuck programs in which something keeps moving, and twins in which that is progress."""

from catalogue.case import NO_CAUSE, Case

STRIDE = Case(
    "a stride of zero, added by assignment",
    "busy-loop",
    """
    def pages(total, width):
        offset = 0
        while offset < total:  # culprit
            label = format(offset, "x").upper()
            offset = offset + width
    ready()
    pages(10**8, 0)
    """,
    says="`width`, which is 0",
)
ATTRIBUTE_STRIDE = Case(
    "a stride of zero in an attribute",
    NO_CAUSE,
    """
    class Reader:
        position, width = 0, 0
        def scan(self, text):
            while self.position < 10**12:  # culprit
                text.count("a", 0, 100)  # culprit
                self.position += self.width  # culprit
    ready()
    Reader().scan("ab" * 100)
    """,
)
RETRIES = Case(
    "a for loop that counts failed attempts",
    NO_CAUSE,
    """
    ready()
    for shard in range(10**9):  # culprit
        try:
            open("manifest").close()  # culprit
            break
        except OSError:
            time.sleep(0.1)  # culprit
    """,
)
BUSY_RETRIES = Case(
    "a busy loop that counts failed attempts",
    NO_CAUSE,
    """
    def load():
        step = 0
        while True:  # culprit
            try:  # culprit
                return os.stat("manifest")  # culprit
            except OSError:  # culprit
                step += 1  # culprit
    ready()
    load()
    """,
)
REGEX = Case(
    "a runaway regular expression",
    NO_CAUSE,
    """
    import re
    ready()
    for line in iter(lambda: "a" * 64 + str(time.time()), None):
        re.fullmatch("(a+)+", line)  # culprit
    """,
)
ALTERNATING = Case(
    "a loop that only changes its stack",
    NO_CAUSE,
    """
    import zlib
    def check(block):
        return zlib.crc32(block)  # culprit
    def pack(block):
        return zlib.adler32(block)  # culprit
    def drain(pending):
        while pending:  # culprit
            check(pending[0])  # culprit
            pack(pending[0])  # culprit
    ready()
    drain([bytes(1 << 20)])
    """,
)
DEADLOCK_BESIDE_COUNTER = Case(
    "a deadlock beside a thread that counts in a global",
    "lock-deadlock",
    """
    beats, guard = 0, Lock()
    def pulse():
        global beats
        while True:
            beats += 1; time.sleep(0.05)
    Thread(target=pulse, daemon=True).start()
    ready()
    for batch in range(10**9):
        with guard:
            guard.acquire()  # culprit
    """,
)
POLLING_BESIDE_COUNTER = Case(
    "a spinning main thread beside one that counts in a global",
    NO_CAUSE,
    """
    beats = rows = 0
    def pulse():
        global beats
        while True:
            beats += 1; time.sleep(0.05)
    def parse():
        global rows
        rows += int("0")  # culprit
    Thread(target=pulse, daemon=True).start()
    ready()
    while rows < 10**12:  # culprit
        parse()  # culprit
    """,
)
FUTURE_BESIDE_SERVER = Case(
    "a future that is never done, beside a health route",
    NO_CAUSE,
    """
    import concurrent.futures, http.server
    probe = http.server.HTTPServer(("127.0.0.1", 0), None)
    Thread(target=probe.serve_forever, daemon=True).start()
    pool = concurrent.futures.ThreadPoolExecutor(1)
    ready()
    pool.submit(os.read, os.pipe()[0], 1).result()  # culprit
    """,
)
LIBRARY_LOOP = Case(
    "a loop that runs wholly within a library",
    None,
    """
    import difflib, random
    before, after = ([str(random.random()) for _ in range(3000)] for _ in range(2))
    ready()
    list(difflib.ndiff(before, after))
    """,
)
BUSY_DATABASE = Case(
    "a database that polls in native code for its own lock",
    NO_CAUSE,
    """
    import sqlite3
    first, second = (sqlite3.connect("rows.db", 10**6, isolation_level=None) for _ in range(2))
    first.execute("create table rows(n)"); first.execute("begin exclusive")
    ready()
    for n in range(10**9):
        second.execute("insert into rows values(?)", [n]); os.getpid()  # culprit
    """,
)

CASES = [
    STRIDE,
    STRIDE.twin(("10**8, 0", "10**8, 1"), ("offset < total", "offset < total * total")),
    ATTRIBUTE_STRIDE,
    ATTRIBUTE_STRIDE.twin(("0, 0", "0, 1")),
    RETRIES,
    RETRIES.twin(("manifest", "train.py"), ("break", "time.sleep(0.1)")),
    BUSY_RETRIES,
    BUSY_RETRIES.twin(('return os.stat("manifest")', 'step += os.stat("train.py").st_nlink')),
    REGEX,
    REGEX.twin(("(a+)+", "a+")),
    ALTERNATING,
    ALTERNATING.twin(("while pending:", "for turn in range(10**9):")),
    DEADLOCK_BESIDE_COUNTER,
    DEADLOCK_BESIDE_COUNTER.twin(("guard.acquire()", "time.sleep(0.01)")),
    POLLING_BESIDE_COUNTER,
    POLLING_BESIDE_COUNTER.twin(('int("0")', 'int("1")')),
    FUTURE_BESIDE_SERVER,
    FUTURE_BESIDE_SERVER.twin(
        ("Thread(target=probe.serve_forever, daemon=True).start()\n", ""),
        ("os.read, os.pipe()[0], 1", "probe.serve_forever"),
    ),
    LIBRARY_LOOP,
    BUSY_DATABASE,
    BUSY_DATABASE.twin(
        ('; first.execute("begin exclusive")', ""), ("os.getpid()", "time.sleep(0.01)")
    ),
]
