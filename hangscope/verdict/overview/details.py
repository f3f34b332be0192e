"""All that is known of one rank, or of one process that belongs to no rank."""

from __future__ import annotations

import shlex
from collections import defaultdict
from collections.abc import Iterator, Sequence

from hangscope.analyzers import alignment, motion, wording
from hangscope.analyzers.activity import activity_of
from hangscope.analyzers.graph import Meeting, MissingRank, WaitGraph
from hangscope.analyzers.job import Job
from hangscope.analyzers.node import Node
from hangscope.analyzers.thread import GONE, ThreadNode
from hangscope.model.capture import Gpu, Process
from hangscope.model.diagnosis import Address
from hangscope.model.overview import Detail, ProcessDetail, Relation, ThreadDetail
from hangscope.plugins.jax.facts import ACCELERATOR, XLA_WAIT
from hangscope.plugins.threads.lock_waits import lock_name, taken_at
from hangscope.verdict.overview.stacks import steps_of
from hangscope.verdict.overview.states import States

_CROWD = 64  # ranks
_MOST_MEETINGS = 4
_KERNEL_STATES = {
    "R": "running",
    "S": "sleeping",
    "D": "in uninterruptible sleep",
    "T": "stopped",
    "t": "stopped by a debugger",
    "Z": "ended",
}


class Details:
    def __init__(self, job: Job, graph: WaitGraph, states: States) -> None:
        self._job, self._graph, self._states = job, graph, states
        self._gpus = {host.name: host.gpus for host in job.capture.hosts}
        self._by_rank: dict[int | None, list[Process]] = defaultdict(list)
        for process in job.capture.processes:
            self._by_rank[process.rank].append(process)
        # Everything that has a page, in the order in which a reader steps through them.
        self.pages = [Address(rank) for rank in sorted(states.ranks)]
        self.pages += [self._address(process) for process in self._by_rank[None]]
        self._rankless = {_page_key(self._address(p)): p for p in self._by_rank[None]}
        self._places = {_page_key(address): index for index, address in enumerate(self.pages)}
        # A meeting's two sides are the same for all its members, and may be thousands of ranks.
        self._sides: dict[Meeting, tuple[Relation | None, Relation | None]] = {}
        for meeting in graph.meetings:
            if len(meeting.calls) + len(graph.targets(meeting)) > _CROWD:
                self._sides_of(meeting)

    def place(self, address: Address) -> int | None:
        """Return the index in `pages` of the page for this address, or None."""
        return self._places.get(_page_key(address))

    def thread_of(self, address: Address) -> Address:
        """Return the address of a rank's thread if ranks are threads there, or else `address`."""
        main = (
            None
            if address.rank is None or address.tid
            else self._states.main_threads.get(address.rank)
        )
        return alignment.address(main) if main and not main.is_main else address

    def of(self, address: Address) -> Detail:
        if address.rank is None:
            root = self._rankless[_page_key(address)]
            processes = [root, *(p for p in self._job.descendants(root) if p.rank is None)]
            main = self._job.main(root)
            who = str(wording.subject([main]))
            state = self._states.of(main)
        else:
            who, state = f"rank {address.rank}", self._states.ranks.get(address.rank, "unseen")
            own = self._by_rank.get(address.rank, ())
            if address.rank not in self._states.main_threads:
                absent = activity_of(MissingRank(address.rank, address.rank in self._job.exited))
                return Detail(who, "", state, absent, [self._process(p) for p in own])
            main = self._states.main_threads[address.rank]
            processes = [main.process, *(p for p in own if p is not main.process)]
        activity = alignment.doing(main, self._graph)
        return Detail(who, main.process.host, state, activity, [*map(self._process, processes)])

    def _address(self, process: Process) -> Address:
        return alignment.address(self._job.main(process))

    def _process(self, process: Process) -> ProcessDetail:
        threads = [
            thread for thread in self._job.threads(process) if thread.frames or process.threads
        ]
        facts = []
        if process.parent and (parent := self._job.parent(process)):
            facts.append(
                Relation("parent", f"pid {parent.pid} {parent.name}", self._address(parent))
            )
        facts += _facts(process, self._gpus.get(process.host, []))
        return ProcessDetail(process, _condition(process), facts, [*map(self._thread, threads)])

    def _thread(self, thread: ThreadNode) -> ThreadDetail:
        is_idle, steps = self._states.is_idle(thread), steps_of(thread)
        return ThreadDetail(
            thread=thread.record,
            address=alignment.address(thread),
            state=self._states.of(thread),
            is_idle=is_idle,
            activity="idle" if is_idle else alignment.doing(thread, self._graph),
            kernel=_kernel(thread),
            relations=[*filter(None, self._waits(thread)), *_resources(thread)],
            steps=steps,
            variables={s: f.locals for s, f in zip(steps, thread.frames, strict=True) if f.locals},
        )

    def _waits(self, thread: ThreadNode) -> Iterator[Relation | None]:
        targets, waiters = self._graph.targets(thread), self._graph.waiters.get(thread, [])
        for side, (label, nodes) in enumerate((("waits for", targets), ("holds up", waiters))):
            meetings = [node for node in nodes if isinstance(node, Meeting)]
            yield from (self._sides_of(meeting)[side] for meeting in meetings[:_MOST_MEETINGS])
            yield self._relation(label, nodes)

    def _sides_of(self, meeting: Meeting) -> tuple[Relation | None, Relation | None]:
        if meeting not in self._sides:
            self._sides[meeting] = (
                self._relation("waits for", self._graph.targets(meeting)),
                self._relation("holds up", list(meeting.calls)),
            )
        return self._sides[meeting]

    @staticmethod
    def _relation(label: str, nodes: Sequence[Node]) -> Relation | None:
        if not (suspects := [node for node in nodes if isinstance(node, wording.Suspect)]):
            return None
        return Relation(label, str(wording.subject(suspects)), alignment.address(suspects[0]))


def _page_key(address: Address) -> int | tuple[str, int, str]:
    return (address.host, address.pid, address.name) if address.rank is None else address.rank


def _facts(process: Process, gpus: Sequence[Gpu]) -> Iterator[Relation]:
    if process.command:
        yield Relation("command", shlex.join(process.command))
    if process.versions:
        yield Relation("versions", ", ".join(map(" ".join, process.versions.items())))
    if accelerator := process.fact(ACCELERATOR):
        yield from (
            Relation("backend", b) for b in accelerator.backends + accelerator.backend_errors
        )
        if (lock := accelerator.tpu_holder) and lock.holder:
            yield Relation("TPU", f"held by pid {lock.holder} {lock.holder_name}".rstrip())
    for gpu in gpus:
        if process.pid in gpu.pids:
            use = (
                [f"kernels ran {gpu.kernel_percent[-1]}% of the time"] if gpu.kernel_percent else []
            )
            errors = [f"{error.kind} {error.code or ''}".rstrip() for error in gpu.errors]
            yield Relation(f"GPU {gpu.index}", ", ".join(filter(None, [gpu.name, *use, *errors])))
    if process.unanswered:
        yield Relation("no answer", ", ".join(process.unanswered))
    for worker in process.ended_workers:
        yield Relation("ended", f"{worker.name}, {wording.ending(worker.exit_status)}")
    yield from (Relation("gap", f"{gap.problem}; {gap.remedy}") for gap in process.gaps)


def _resources(thread: ThreadNode) -> Iterator[Relation]:
    record = thread.record
    if record.lock:
        notes = [record.lock.kind] if record.lock.name else []
        notes += ["its owner has ended"] * record.lock.has_owner_ended
        notes += ["made before the fork"] * record.lock.is_inherited
        yield Relation("wants", ", ".join([lock_name(record.lock), *notes]))
    if record.file_lock:
        holder = f", held by pid {record.file_lock.holder}" if record.file_lock.holder else ""
        yield Relation("wants", f"the lock on {record.file_lock.path}{holder}")
    for hold in record.holds:
        if hold.frame < len(thread.frames):
            # Only those who want a lock know its name.
            wanted = (other.record.lock for other in thread.job.threads(thread.process))
            lock = next((lock for lock in wanted if lock and lock.key == hold.key), None)
            doubt = ", it seems" if hold.is_inferred else ""
            name = lock_name(lock) if lock else "a lock"
            yield Relation("holds", f"{name}, taken at {taken_at(thread, hold)}{doubt}")
    if wait := record.fact(XLA_WAIT):
        yield Relation("in XLA", f"{wait.kind} {wait.name}".rstrip())
    if record.samples and record.samples[-1].holds_gil:
        yield Relation("holds", "the GIL")
    for descriptor in record.descriptors:
        silence = descriptor.silent_for
        quiet = f", silent for {wording.duration(silence)}" if silence else ""
        yield Relation(f"fd {descriptor.number}", f"{descriptor.kind} {descriptor.target}{quiet}")


def _kernel(thread: ThreadNode) -> str:
    """Return what the kernel shows of a thread, or "" if that is not known.

    An example is `sleeping in futex; 0% of a core over 1.5 s`.
    """
    samples, call = thread.samples, thread.record.syscall
    if (
        not samples
        or thread.process.origins
        or thread.record.task
        or samples[-1].state not in _KERNEL_STATES
    ):
        return ""
    words = _KERNEL_STATES[samples[-1].state]
    if call:
        details = ", ".join(filter(None, [call.kernel_function, call.path]))
        words += f" in {call.name}" + (f" ({details})" if details else "")
        if call.wakes_in is not None:
            words += f", for up to {wording.duration(call.wakes_in)} more"
    if (period := motion.span(samples)) > 0:
        words += f"; {motion.cpu_share(samples):.0%} of a core over {wording.duration(period)}"
    return words


def _condition(process: Process) -> str:
    if process.crash and process.crash.kind:
        return f"raised {process.crash.kind}: {process.crash.message}"
    if process.state in GONE:
        return wording.ending(process.exit_status)
    if process.origins:
        sources = {"log": "a log", "dump": "a Flight Recorder dump", "stacks": "a stack dump"}
        return f"known from {' and '.join(sources.get(o, f'a {o}') for o in process.origins)}"
    if process.state == "traced":
        return f"held by a debugger, pid {process.tracer}"
    is_aged = process.age > 0 and process.state == "alive"
    return f"alive for {wording.duration(process.age)}" if is_aged else process.state
