"""Faults of a job's devices, of which whatever else was found is only a result."""

from __future__ import annotations

from hangscope.analyzers.actor import Actor
from hangscope.analyzers.causes.cause import Cause
from hangscope.analyzers.causes.devices import gpu_faults, jax_logs, tpu
from hangscope.analyzers.causes.devices.gpu_binding import explain_binding
from hangscope.analyzers.causes.devices.tpu_in_use import explain_tpu_in_use
from hangscope.analyzers.causes.devices.xla_threads import explain_shared_group
from hangscope.analyzers.graph import WaitGraph
from hangscope.analyzers.job import Job
from hangscope.analyzers.remarks import Remarks, remarks_of
from hangscope.device_messages import JAX_GAVE_UP


def reconsider(job: Job, graph: WaitGraph, causes: list[Cause]) -> list[Cause]:
    """`causes` are what the stacks and the waits between them come to."""
    remarks = remarks_of(job)
    if job.is_post_mortem and (logged := _explain_log(job, causes, remarks)):
        causes = [logged]
    deeper = (
        _explain_tpu(job, graph, causes, remarks)
        or explain_shared_group(job, graph)
        or explain_binding(job, graph, causes, remarks)
        or (job.gpus and gpu_faults.explain_failed_gpu(job, graph, causes))
    )
    if deeper:
        return [deeper]
    if logged := gpu_faults.explain_logged_xid(job, graph, remarks["xid"]):
        return [logged] if logged.culprits else [*causes, logged]
    return gpu_faults.weigh_gpu_activity(job, graph, causes) if job.gpus else causes


def _explain_log(job: Job, causes: list[Cause], remarks: Remarks) -> Cause | None:
    """JAX aborts every process in the end, so only an error of a rank's own says more."""
    blamed = [party for cause in causes for party in cause.culprits]
    crashes = (party.process.crash for party in blamed if isinstance(party, Actor))
    errors = [crash for crash in crashes if crash and crash.kind]
    if any(not JAX_GAVE_UP.search(error.message) for error in errors):
        return None
    if told := jax_logs.explain_jax_log(job, remarks):
        return told
    # XLA ends each process that has waited too long.
    return (
        jax_logs.explain_xla_rendezvous(remarks) if remarks["xla gave up"] or not blamed else None
    )


def _explain_tpu(job: Job, graph: WaitGraph, causes: list[Cause], remarks: Remarks) -> Cause | None:
    starting = tpu.starters(job, graph)
    in_use = explain_tpu_in_use(starting, remarks)
    if in_use:
        has_failed = in_use.status == "failed" and in_use.confidence != "possible"
        if has_failed or in_use.status == "hang" or not causes:
            return in_use
    if starting:
        # A host that is there, and has not got as far, is why the others wait.
        own = {actor.rank for actor in starting} | {None}
        is_explained = any(
            party.rank not in own and (isinstance(party, Actor) or party.has_exited)
            for cause in causes
            for party in cause.culprits
        )
        return None if is_explained else tpu.explain_tpu_wait(job, graph, starting, remarks)
    # JAX's warning alone says little where the job went on, to fail in some other way.
    if remarks["tpu peer"] or (remarks["tpu slow"] and not causes):
        return tpu.explain_tpu_wait(job, graph, [], remarks)
    return None
