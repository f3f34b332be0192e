"""What moved between two captures of one job."""

from __future__ import annotations

from hangscope.analyzers import alignment, wording
from hangscope.analyzers.job import Job
from hangscope.analyzers.motion import Motion
from hangscope.analyzers.thread import GONE, ThreadNode
from hangscope.model.diagnosis import Address
from hangscope.model.overview import Movement
from hangscope.model.ranks import RankSet


def movement(before: Job, after: Job) -> Movement:
    earlier, later = _threads(before), _threads(after)
    moved = {
        address: how
        for address, thread in later.items()
        if (how := _how(earlier.get(address), thread))
    }
    main_threads = [main for main in after.main_threads if alignment.address(main) in moved]
    gone = [
        main
        for main in before.main_threads
        if main.process.state not in GONE and alignment.address(main) not in later
    ]
    parts = [f"{wording.subject(main_threads)} moved"] if main_threads else []
    parts += [f"{wording.subject(gone).is_} gone"] if gone else []
    if not parts and moved:
        parts = [f"only {wording.subject([later[address] for address in moved])} moved"]
    ranks = wording.ranks_of([*main_threads, *gone]) if main_threads or gone else RankSet()
    return Movement(", and ".join(parts) or "nothing moved", ranks, moved)


def _threads(job: Job) -> dict[Address, ThreadNode]:
    """Return the main threads and those that run the user's code, by address.

    Others are left out, since a library's timers move in any job, hung or not.
    """
    main_threads = set(job.main_threads)
    return {
        alignment.address(thread): thread
        for process in job.capture.processes
        if process.state not in GONE
        for thread in job.threads(process)
        if thread in main_threads or (thread.user_frames and process.role != "launcher")
    }


def _how(before: ThreadNode | None, after: ThreadNode) -> str:
    if before is None:
        return "is new"
    if before.user_frames and after.user_frames and alignment.path(before) != alignment.path(after):
        return f"was at {before.location}"
    counts = {group.key: group.count for group in before.process.groups}
    issued = sum(
        group.count - earlier
        for group in after.process.groups
        if group.count is not None and (earlier := counts.get(group.key)) is not None
    )
    if issued > 0 and after.is_main:
        return f"issued {issued} more collective{'s' * (issued > 1)}"
    for old, new in zip(before.user_frames, after.user_frames, strict=False):
        for name, value in new.locals.items():
            if old.locals.get(name, value) != value:
                return f"had {name}={old.locals[name]}, and has {name}={value}"
    return "is advancing" if after.motion is Motion.ADVANCING else ""
