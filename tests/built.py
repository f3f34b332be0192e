"""Building captures by hand, for jobs too large or too odd to run."""

from hangscope.collectors.outline import Outline
from hangscope.model.capture import (
    Capture,
    Frame,
    Group,
    Host,
    NativeFrame,
    Process,
    Sample,
    Syscall,
    Thread,
)
from hangscope.model.ranks import RankSet
from hangscope.verdict import diagnose

C10D = "/venv/lib/python3.11/site-packages/torch/distributed/distributed_c10d.py"
SCRIPT = "/srv/train.py"
TIMES = (0.0, 0.5, 1.0, 1.5)


def at(line, function="main", **variables):
    return Frame(SCRIPT, line, function, {name: str(value) for name, value in variables.items()})


def call(name, **variables):
    return Frame(C10D, 1, name, {key: str(value) for key, value in variables.items()})


def thread(tid, frames, *, busy=False, moving=False, native=(), syscall="futex", wakes_in=None):
    samples = [
        Sample(
            time,
            "R" if busy else "S",
            cpu_ns=1 + int(time * 1e9) * busy,
            switches=1 + index * moving,
            stack=0 if frames else None,
            variables=index * moving,
        )
        for index, time in enumerate(TIMES)
    ]
    return Thread(
        tid,
        "MainThread",
        samples,
        [list(frames)] if frames else [],
        [NativeFrame(symbol, "lib.so") for symbol in native],
        None if busy else Syscall(syscall, wakes_in=wakes_in),
    )


def group(name, ranks, issued=None, backend="gloo"):
    counts = [] if issued is None else [(time, issued) for time in TIMES]
    return Group(
        name, ranks, backend, is_default=name == "0", issued=counts, is_queued=backend == "nccl"
    )


def rank(number, size, *frames, issued=None, backend="gloo", groups=(), state="alive", **how):
    pid = 100 + number % 8
    return Process(
        host=f"n{number // 8}",
        pid=pid,
        role="rank",
        rank=number,
        world_size=size,
        state=state,
        threads=[thread(pid, frames, **how)],
        groups=[group("0", RankSet.span(0, size), issued, backend), *groups],
    )


def on_gpu(number, size, line, issued=None):
    native = ["cudaStreamSynchronize"]
    return rank(number, size, at(line), issued=issued, backend="nccl", busy=True, native=native)


def capture(processes, source=""):
    outline, hosts = Outline(source.encode()), {}
    for process in processes:
        host = hosts.setdefault(process.host, Host(process.host, sites={SCRIPT: {}}))
        host.pids.append(process.pid)
        for frame in process.threads[0].frames if process.threads and source else ():
            if frame.file == SCRIPT:
                host.sites[SCRIPT][frame.line] = outline.site(frame.line, frame.function)
    return Capture(list(hosts.values()), list(processes))


def blames(processes, source=""):
    """Each finding's code and culprit ranks."""
    findings = diagnose(capture(processes, source)).findings
    return [(finding.code, str(finding.ranks)) for finding in findings]


def one_odd_rank(size, odd):
    return [
        rank(
            r,
            size,
            at(3 if r == odd else 4),
            call("barrier" if r == odd else "all_reduce"),
            issued=9,
        )
        for r in range(size)
    ]
