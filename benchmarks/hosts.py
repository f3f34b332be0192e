"""Time `attach --hosts` beside `clush … py-spy dump`, and the merge of thousands of hosts."""

from __future__ import annotations

import argparse
import base64
import gc
import json
import multiprocessing
import os
import resource
import statistics
import subprocess
import sys
import tempfile
import time
import zlib
from collections.abc import Collection, Iterable, Iterator, Sequence
from pathlib import Path

from msgspec.structs import replace

from hangscope import demo
from hangscope.capturing.cluster import LARGE_JOB_GC
from hangscope.capturing.local import capture_job
from hangscope.collectors.hosts import wire
from hangscope.collectors.hosts.fleet import Fleet
from hangscope.collectors.hosts.messages import Part
from hangscope.collectors.hosts.transport import Line, Transport
from hangscope.collectors.live.pyspy import find_py_spy
from hangscope.model import bundle
from hangscope.model.capture import Capture, Process
from hangscope.model.ranks import RankSet
from hangscope.verdict import diagnose

sys.path.insert(0, str(Path(__file__).parent.parent / "tests"))
from harness import HANGSCOPE, JOBS, JOINED, READY, TORCH, Job, meeting_point, wait_until
from network import Network, hiding

RANKS = 8  # of a simulated host
LOADING = "next(batches := iter(torch.utils.data.DataLoader(range(999), num_workers=8)))\n"
HANG = "dist.barrier(); ready()\nif rank == 1: time.sleep(9000)\ndist.all_reduce(x)"


def describe(seconds: Sequence[float]) -> str:
    return f"{statistics.median(seconds):.1f} s ({min(seconds):.1f} to {max(seconds):.1f})"


def over_ssh(count: int, rounds: int) -> None:
    with tempfile.TemporaryDirectory() as folder:
        servers, job = Job(Path(folder, "hosts")), Job(Path(folder, "job"))
        try:
            network = Network(servers, count)
            network.launch(job.write(HANG, READY + TORCH + JOINED), network.names)
            wait_until(lambda: job.output.count("is ready") == count, "the ranks", 900)
            for is_native in (False, True):
                pairs = [
                    (time_attach(network, is_native), time_clush(network, is_native))
                    for _ in range(rounds)
                ]
                ours, theirs = zip(*pairs, strict=True)
                ratio = statistics.median(ours) / statistics.median(theirs)
                print(
                    f"{count} hosts, {'native' if is_native else 'Python'} stacks: "
                    f"attach {describe(ours)}, clush {describe(theirs)}, ratio {ratio:.2f}"
                )
            for name in network.names:
                network.run(name, *hiding(Path(folder)))
            first, second = (time_attach(network, is_native=True) for _ in range(2))
            print(f"with nothing installed: {first:.1f} s at first, and then {second:.1f} s")
        finally:
            job.end()
            servers.end()


def timed(network: Network, command: Sequence[object]) -> tuple[float, str]:
    words, variables = [*network.head, *map(str, command)], os.environ | network.environment
    began = time.perf_counter()
    result = subprocess.run(words, capture_output=True, env=variables, check=False)
    return time.perf_counter() - began, result.stdout.decode(errors="replace")


def time_attach(network: Network, is_native: bool) -> float:
    options = ["--hosts", ",".join(network.names), "--json", "--out", network.job.out]
    options += ["--host-timeout", 120] + ["--no-native"] * (not is_native)
    seconds, output = timed(network, [*HANGSCOPE, "attach", *options])
    verdict = json.loads(output)
    blamed = [([c["rank"] for c in f["culprits"]], f["waiting_ranks"]) for f in verdict["findings"]]
    if blamed != [([1], [rank for rank in range(len(network.names)) if rank != 1])]:
        sys.exit(f"attach missed a rank, so its time means nothing: {blamed} {verdict['gaps']}")
    for gap in verdict["gaps"]:  # hosts that share a few cores can miss a deadline
        print(f"  gap: {gap}")
    return seconds


def time_clush(network: Network, is_native: bool) -> float:
    dump = f"{find_py_spy()} dump {'--native' * is_native} --pid $(pgrep -nf '[h]ost_ranks.py')"
    clush = [Path(sys.executable).with_name("clush"), "-f", len(network.names)]
    seconds, output = timed(network, [*clush, "-w", ",".join(network.names), dump])
    if output.count("(train.py:") < len(network.names):
        sys.exit(f"py-spy missed a host, so its time means nothing: {output}")
    return seconds


class Replay(Transport):
    """Hosts whose answers are all there already."""

    def __init__(self, answers: Iterable[bytes]) -> None:
        super().__init__((), None)
        for number, answer in enumerate(answers):
            for line in answer.splitlines():
                self.events.put(Line(f"n{number}", line))

    def start(self, command: Sequence[str]) -> None: ...

    def tell(self, lines: bytes, hosts: Collection[str] | None = None) -> None: ...

    def close(self) -> None: ...


def simulate(real: Capture, count: int) -> Iterator[bytes]:
    """The real host's part for each host, renumbered. Only the first keeps its culprit."""
    cause = diagnose(real).findings[0]
    ranks = {p.rank: p for p in real.processes if p.role == "rank"}
    victim, size = ranks[next(iter(cause.waiting_ranks))], count * RANKS

    def renumbered(process: Process, host: int) -> Process:
        if process.role != "rank" or process.rank is None:
            return process
        threads, groups = process.threads, process.groups
        if host and process.rank in cause.ranks:
            threads = [
                replace(t, tid=process.pid) if t is victim.main_thread else t
                for t in victim.threads
            ]
            groups = victim.groups
        groups = [replace(group, ranks=RankSet.span(0, size)) for group in groups]
        rank = host * RANKS + process.rank
        return replace(process, rank=rank, world_size=size, threads=threads, groups=groups)

    for host in range(count):
        part = Capture(real.hosts, [renumbered(process, host) for process in real.processes])
        yield wire.lines(Part(part, 1.5, is_last=True))


def answers_in(path: Path) -> Iterator[bytes]:
    with open(path, "rb") as file:
        yield from file


def merge(saved_answers: Path, count: int, culprits: str) -> str:
    """In a process of its own, for its memory. Times are of the CPU."""
    gc.set_threshold(LARGE_JOB_GC)  # as `attach` does
    began = time.process_time()
    fleet = Fleet(Replay(answers_in(saved_answers)), lambda _: None)
    fleet.gather("merging", lambda remote: remote.part)
    capture = fleet.capture()
    merged = time.process_time()
    found = diagnose(capture).findings[0]
    diagnosed = time.process_time()
    assert (str(found.ranks), len(found.waiting_ranks)) == (culprits, count * RANKS - 1)
    with tempfile.TemporaryDirectory() as out:
        bundle.save(capture, Path(out))
        saved = time.process_time()
    megabytes = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024
    words = [
        b"".join(line[11:] for line in answer.splitlines()) for answer in answers_in(saved_answers)
    ]
    parsing = time.process_time()
    for word in words:
        json.loads(zlib.decompress(base64.urlsafe_b64decode(word)))
    peer = time.process_time() - parsing
    return (
        f"{count} hosts: merge {merged - began:.2f} s, diagnose {diagnosed - merged:.2f} s, "
        f"save {saved - diagnosed:.2f} s, {megabytes:.0f} MB; json.loads of the parts {peer:.2f} s"
    )


def simulated(counts: Sequence[int]) -> None:
    with demo.running("absent", RANKS) as launcher:
        real = capture_job([launcher])
    print(f"a real part of {RANKS} ranks: {len(wire.lines(Part(real, 1.5))) / 1000:.1f} kB as sent")
    culprits = str(diagnose(real).findings[0].ranks)
    for count in counts:
        with (
            multiprocessing.get_context("spawn").Pool(1) as pool,
            tempfile.NamedTemporaryFile() as file,
        ):
            file.writelines(
                answer.replace(b"\n", b"\r") + b"\n" for answer in simulate(real, count)
            )
            file.flush()
            print(pool.apply(merge, (Path(file.name), count, culprits)))


def with_workers(rounds: int) -> None:
    with tempfile.TemporaryDirectory() as folder:
        job = Job(Path(folder)).write(LOADING + HANG, READY + TORCH + JOINED)
        try:
            command = [sys.executable, JOBS / "fork_ranks.py", job.script, RANKS]
            job.start(command, meeting_point()).wait_ready(RANKS, 300)
            ours, theirs, pids = [], [], [str(process.pid) for process in job.processes()]
            for _ in range(rounds):
                began = time.perf_counter()
                if (verdict := job.diagnose()).blames[1].keys() != {1} or verdict.gaps:
                    sys.exit(f"attach was wrong, so its time means nothing: {verdict}")
                ours.append((between := time.perf_counter()) - began)
                for pid in pids:
                    dump = [str(find_py_spy()), "dump", "--native", "--pid", pid]
                    subprocess.run(dump, capture_output=True, check=True)
                theirs.append(time.perf_counter() - between)
        finally:
            job.end()
    ratio = statistics.median(ours) / statistics.median(theirs)
    times = f"attach {describe(ours)}, py-spy {describe(theirs)}"
    print(f"{len(pids)} processes: {times}, ratio {ratio:.2f}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--ssh", type=int, default=32, help="hosts; they need root, 0 for none")
    parser.add_argument("--simulated", type=int, nargs="*", default=[512, 2048, 16384])
    parser.add_argument("--workers", action=argparse.BooleanOptionalAction, default=True)
    parser.add_argument("--rounds", type=int, default=3)
    given = parser.parse_args()
    print(f"{len(os.sched_getaffinity(0))} cores; median and range of {given.rounds}")
    if given.simulated:
        simulated(given.simulated)
    if given.workers:
        with_workers(given.rounds)
    if given.ssh:
        over_ssh(given.ssh, given.rounds)


if __name__ == "__main__":
    main()
