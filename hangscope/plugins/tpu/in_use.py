"""A TPU that another process has, or whose lock file was left behind."""

from __future__ import annotations

from collections.abc import Sequence

from hangscope.analyzers.error_messages import ErrorMessages, has_raised, speakers
from hangscope.analyzers.label import Label
from hangscope.analyzers.liveness import Basis, State
from hangscope.analyzers.obstacle import Obstacle, Weight
from hangscope.analyzers.thread import ThreadNode
from hangscope.model.capture import FileLock, Process
from hangscope.plugins.jax.facts import ACCELERATOR, Accelerator
from hangscope.plugins.tpu.facts import TPU_LOCK_FILE, TpuSlice, tpu_slice


def slice_of(process: Process) -> TpuSlice:
    return tpu_slice(process.environment, process.host)


def holder_of(thread: ThreadNode) -> FileLock | None:
    return thread.process.fact(ACCELERATOR, Accelerator()).tpu_holder


def explain_tpu_in_use(starting: Sequence[ThreadNode], messages: ErrorMessages) -> Obstacle | None:
    refusals = [*messages["tpu held"], *messages["tpu lock"]]
    # libtpu takes a leftover file over, unless it is another user's. Then it fails, and says so.
    blocked = [
        thread
        for thread in starting
        if (lock := holder_of(thread))
        and (not lock.is_stale or slice_of(thread.process).hosts == 1)
    ]
    # A helper process that imports JAX is refused too, and is none the worse on the CPU.
    refusals = [
        refusal
        for refusal in refusals
        if not (who := refusal.speaker) or who.process.role != "worker" or has_raised(who)
    ]
    if not (blocked or refusals):
        return None
    culprits = blocked or speakers(refusals)
    lock = next(filter(None, map(holder_of, culprits)), None)
    pid = next(filter(None, (refusal.number("pid") for refusal in refusals)), None)
    is_stale = lock.is_stale and not pid if lock else not messages["tpu held"]
    state: State = State.STUCK if blocked else State.FAILED
    evidence = [
        refusal.cite("libtpu refused to start") for refusal in refusals[:1] if refusal.place
    ]
    if not blocked and culprits and not any(has_raised(a) or a.process.origins for a in culprits):
        state = State.STUCK if starting else State.ADVANCING
        evidence.append("JAX has fallen back to the CPU")
    # Old versions only log this, from every helper process too.
    is_fatal = blocked or any("rror" in r.text or "ABORTED" in r.text for r in refusals)
    basis: Basis = Basis.INFERRED if is_fatal or state != State.FAILED else Basis.GUESSED
    if lock and lock.holder:
        holder = f"pid {lock.holder}" + f" ({lock.holder_name})" * bool(lock.holder_name)
        why, basis = f"{holder} holds it", Basis.READ if refusals else Basis.INFERRED
        evidence.append(
            f"that process has {lock.path} {'open' if '/dev/' in lock.path else 'locked'}"
        )
        advice = f"let pid {lock.holder} finish, or end it; one process at a time can use a TPU"
    elif is_stale:
        why = f"{TPU_LOCK_FILE} is {'stale' if lock else 'probably stale'}"
        evidence += ["no process has it locked, or a chip open"] * bool(lock)
        basis = Basis.INFERRED if refusals else Basis.GUESSED
        advice = f"delete it with `sudo rm {TPU_LOCK_FILE}`, once `sudo lslocks` shows no holder"
    elif pid:
        why = f"pid {pid} {'held' if lock else 'holds'} it"
        advice = f"let pid {pid} finish, or end it, and start the job again"
    else:
        why = "another process holds it"
        advice = (
            "find it with `sudo lsof -w /dev/accel* /dev/vfio/*`; "
            f"if there is none, `sudo rm {TPU_LOCK_FILE}`"
        )
    label = Label(
        "tpu-in-use",
        lambda who, _: f"{who if culprits else 'the job'} cannot have the TPU: {why}",
        evidence=evidence,
        help=[advice],
    )
    return Obstacle(state, basis, label, culprits, weight=Weight.SETUP)
