"""Tasks that were given the wrong view of their node's GPUs.

One GPU for each task is right for many jobs. So a binding is never a finding by itself: only where
the job has failed, or stands still, in the way that this binding would make it.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence

from hangscope.analyzers import wording
from hangscope.analyzers.cause import Cause
from hangscope.analyzers.graph import Meeting, MissingRank, WaitGraph, rank_node
from hangscope.analyzers.job import Job
from hangscope.analyzers.motion import Motion
from hangscope.analyzers.remarks import Remark, Remarks, has_raised, remarks_of, speakers
from hangscope.analyzers.rules import Inquiry
from hangscope.analyzers.thread import GONE, ThreadNode
from hangscope.analyzers.wording import Suspect
from hangscope.model.diagnosis import Confidence, Status
from hangscope.model.ranks import MAX_RANK
from hangscope.plugins.gpu import activity as gpus
from hangscope.plugins.gpu.facts import UNBIND, GpuBinding, gpu_binding
from hangscope.plugins.jax import calls as jax_calls
from hangscope.plugins.jax.calls import JaxCall
from hangscope.plugins.jax.facts import ACCELERATOR, Accelerator

_SEGFAULT = -11
_FIRST_COLLECTIVES = 2  # a job that has got further has working links
_OWN_GPUS = "give each rank its own GPU: call `torch.cuda.set_device(local_rank)`, or ask for more"


def _binding(thread: ThreadNode) -> GpuBinding:
    return gpu_binding(thread.process.environment)


def review_binding(inquiry: Inquiry) -> list[Cause] | None:
    job, graph, causes, _ = inquiry
    return [cause] if (cause := _explain_binding(job, graph, causes, remarks_of(job))) else None


def _explain_binding(
    job: Job, graph: WaitGraph, causes: Sequence[Cause], remarks: Remarks
) -> Cause | None:
    if remarks["shared gpu"]:
        return _told_shared(job, remarks["shared gpu"])
    # JAX only logs CUDA's reason, and raises an error that can have many others.
    refused = [r for r in remarks["no cuda"] if r.speaker and _wanted(r.speaker) is not None]
    if told := [r for r in (*remarks["no such gpu"], *refused) if _bears_on_outcome(r, causes)]:
        return _told_missing(told, remarks)
    if (
        not any("CUDA_VISIBLE_DEVICES" in p.environment for p in job.ranks.values())
        and not job.gpus
    ):
        return None
    if any(main.motion is Motion.ADVANCING for main in job.main_threads) and not causes:
        return None
    for cause in causes:
        if cause.code in ("rank-exited", "rendezvous-incomplete") and (
            found := _left_for_lack(job, graph, cause)
        ):
            return found
    is_stalled = bool(causes) and all(_may_be_of_links(cause) for cause in causes)
    if (is_stalled or not causes) and (lacking := [a for a in job.main_threads if _will_lack(a)]):
        return _missing(lacking, _binding(lacking[0]), _wanted(lacking[0]), "possible", "hang")
    users = (
        [main for main in job.main_threads if _is_at_first_gpu_collective(main)]
        if is_stalled
        else []
    )
    return _sharing(users, causes) or _apart(users, causes)


def _may_be_of_links(cause: Cause) -> bool:
    """All ranks are there and nothing happens, or one has crashed in native code."""
    has_crashed = any(
        isinstance(suspect, ThreadNode) and suspect.process.exit_status == _SEGFAULT
        for suspect in cause.culprits
    )
    return cause.code in ("collective-stalled", "no-progress") or has_crashed


def _wanted(thread: ThreadNode) -> int | None:
    """The first GPU that JAX was told to use, and cannot see."""
    wanted = thread.process.fact(ACCELERATOR, Accelerator()).wanted_gpus
    return next(filter(_binding(thread).lacks, wanted), None)


def _will_lack(thread: ThreadNode) -> bool:
    platforms = thread.process.environment.get("JAX_PLATFORMS") or "cuda"
    is_for_gpu = "cuda" in platforms or "gpu" in platforms
    return is_for_gpu and _wanted(thread) is not None and thread.is_in(jax_calls.BACKEND_START)


def _missing(
    culprits: Sequence[Suspect],
    binding: GpuBinding | None,
    index: int | None,
    confidence: Confidence,
    status: Status,
    evidence: Sequence[str] = (),
) -> Cause:
    gpu = "a GPU" if index is None else f"GPU {index}"
    is_known = binding is not None and bool(binding.visible)
    sees = f", and can see only {binding.seen}" if binding and is_known else " that it cannot see"
    advice = [UNBIND]
    if binding and is_known and not binding.policy:
        advice = ["start no more tasks on a node than it has GPUs, and let each task see them all"]
    elif not is_known:
        advice = [f"under Slurm, {UNBIND}", "start no more ranks on a node than it has GPUs"]

    def summary(who: wording.Subject, _: wording.Subject) -> str:
        if len(culprits) > 1:
            return f"{who} ask for GPUs that they cannot see"
        return f"{who if culprits else 'a task'} asks for {gpu}{sees}"

    lines = [*evidence, *([f"it has {binding.source}"] if binding and is_known else [])]
    return Cause("gpu-binding", confidence, culprits, summary, advice, lines, status)


def _bears_on_outcome(remark: Remark, causes: Sequence[Cause]) -> bool:
    """A live process that was refused, and went on, has fallen back to the CPU."""
    return bool(remark.place or (remark.speaker and has_raised(remark.speaker))) or (
        bool(causes) and all(cause.confidence == "possible" for cause in causes)
    )


def _told_missing(told: list[Remark], remarks: Remarks) -> Cause:
    culprits, first = speakers(told), told[0]
    binding = _binding(culprits[0]) if culprits else None
    evidence = [first.cite(f"it failed with `{first.fields['error']}`")]
    evidence += [
        remark.cite("--gpus-per-task hides each task's GPU from the others")
        for remark in remarks["gpus per task"][:1]
    ]
    # A process that has raised, and waits for the others before it exits, makes this a hang.
    is_alive = any(a.process.state not in GONE and not a.process.origins for a in culprits)
    status: Status = "hang" if is_alive and not any(a.process.crash for a in culprits) else "failed"
    if all("peer" in remark.fields for remark in told):
        cause = _unreachable(culprits, binding, "likely", evidence)
        cause.status = status
        return cause
    index = first.number("index")
    if index is None and culprits and binding:
        local = culprits[0].process.environment.get("LOCAL_RANK", "")
        guesses = (_wanted(culprits[0]), int(local) if local.isdecimal() else binding.local_id)
        index = next((n for n in guesses if n is not None and binding.lacks(n)), None)
    is_proven = bool(binding and index is not None and binding.lacks(index))
    is_proven &= any(map(has_raised, culprits))
    return _missing(
        culprits, binding, index, "confirmed" if is_proven else "likely", status, evidence
    )


def _left_for_lack(job: Job, graph: WaitGraph, cause: Cause) -> Cause | None:
    """At the job's start, just those tasks are gone whose numbers exceed the GPUs they see."""
    gone = [suspect for suspect in cause.culprits if _is_gone(suspect)]
    alive = [main for main in job.main_threads if main.process.state not in GONE]
    if (
        not gone
        or len(gone) < len(cause.culprits)
        or not all(_is_starting(a, graph) for a in alive)
    ):
        return None
    bindings = [binding for binding in map(_binding, alive) if binding.policy]
    lacking = {
        rank: (binding, index)
        for binding in bindings
        for index, rank in enumerate(binding.tasks)
        if binding.lacks(index)
    }
    if set(lacking) != {suspect.rank for suspect in gone}:
        return None
    binding, index = lacking[gone[0].rank or 0]
    who = wording.subject(gone)
    found = _missing(gone, binding, index, "likely", "hang")
    found.evidence = [
        f"{who.has} exited, and JAX and most scripts take GPU number SLURM_LOCALID",
        f"Slurm's binding {binding.policy} shows each task only {binding.seen}",
    ]
    return found


def _is_gone(suspect: Suspect) -> bool:
    """With no error of its own on record."""
    if isinstance(suspect, MissingRank):
        return suspect.has_exited
    return suspect.process.state in GONE and not (
        suspect.process.crash and suspect.process.crash.kind
    )


def _is_starting(thread: ThreadNode, graph: WaitGraph) -> bool:
    calls = [target.call for target in graph.targets(thread) if isinstance(target, Meeting)]
    if calls and isinstance(calls[0], JaxCall):
        is_on_cpu = thread.process.environment.get("JAX_PLATFORMS") == "cpu"
        return not is_on_cpu and (calls[0].is_rendezvous or calls[0].kind == jax_calls.START)
    return any(call.is_rendezvous or (call.number or 0) <= 1 for call in calls)


def _is_at_first_gpu_collective(thread: ThreadNode) -> bool:
    process = thread.process
    if "cuda" in process.fact(ACCELERATOR, Accelerator()).backends:
        return not thread.innermost_loop or not _has_looped(thread)
    counts = [group.count or 0 for group in process.groups if "nccl" in group.backend]
    return bool(counts) and max(counts) <= _FIRST_COLLECTIVES


def _has_looped(thread: ThreadNode) -> bool:
    frames = thread.user_frames
    counters = (f.integer(name) for f in frames for b in thread.blocks(f) for name in b.counters)
    return any((number or 0) > 1 for number in counters)


def _node(thread: ThreadNode) -> str:
    return thread.process.environment.get("SLURMD_NODENAME") or thread.process.host


def _sharing(users: Sequence[ThreadNode], causes: Sequence[Cause]) -> Cause | None:
    by_gpu: dict[tuple[str, str], list[ThreadNode]] = defaultdict(list)
    for thread in users:
        binding = _binding(thread)
        used = [gpu for gpu in gpus.gpus_of(thread) if thread.process.pid in gpu.pids]
        if len(used) == 1:
            by_gpu[_node(thread), str(used[0].index)].append(thread)
        # Where Slurm confines each task to a GPU of its own, each calls that one 0.
        elif not used and binding.visible and len(binding.visible) == 1 and not binding.is_private:
            by_gpu[_node(thread), binding.visible[0]].append(thread)
    shared = {place: threads for place, threads in by_gpu.items() if len(threads) > 1}
    if not shared:
        return None
    (node, gpu), first = next(iter(shared.items()))
    return Cause(
        "gpu-binding",
        "likely",
        [thread for threads in shared.values() for thread in threads],
        lambda *_: f"{wording.subject(first)} share GPU {gpu} of {node}",
        evidence=["NCCL needs a GPU of its own for each rank"],
        help=[_OWN_GPUS],
        status=causes[0].status,
    )


def _apart(users: Sequence[ThreadNode], causes: Sequence[Cause]) -> Cause | None:
    confined = [a for a in users if (b := _binding(a)).is_private and len(b.tasks) > 1]
    if not confined:
        return None
    cause = _unreachable(confined, _binding(confined[0]), "possible", [])
    cause.status = causes[0].status
    return cause


def _unreachable(
    culprits: Sequence[ThreadNode],
    binding: GpuBinding | None,
    confidence: Confidence,
    told: list[str],
) -> Cause:
    return Cause(
        "gpu-binding",
        confidence,
        culprits,
        lambda who, _: f"{who if culprits else 'tasks'} cannot reach the other GPUs of a node",
        evidence=[*told, *([f"it has {binding.source}"] if binding and binding.visible else [])],
        help=[UNBIND],
    )


def _told_shared(job: Job, told: Sequence[Remark]) -> Cause:
    """NCCL numbers ranks within their group, so these are the job's only if their speaker's is."""
    pair = told[0].number("first") or 0, told[0].number("second") or 0
    is_told = "first" in told[0].fields  # NCCL 2.30 names no ranks
    is_global = is_told and all(
        r.speaker is None or r.speaker.rank in (None, r.number("first")) for r in told
    )
    ranks = {r.number(side) or 0 for r in told for side in ("first", "second")} if is_global else ()
    culprits = [rank_node(job, rank) for rank in sorted(ranks) if rank < MAX_RANK]
    which = f"its ranks {pair[0]} and {pair[1]}" if is_told else "several ranks"
    return Cause(
        "gpu-binding",
        "confirmed",
        culprits or speakers(list(told)),
        lambda who, _: (
            f"{who} {who.verb('shares a GPU with another', 'share a GPU')}"
            if culprits or speakers(list(told))
            else "several ranks share a GPU"
        ),
        evidence=[told[0].cite(f"NCCL found {which} on one device")],
        help=[_OWN_GPUS],
        status="failed",
    )
