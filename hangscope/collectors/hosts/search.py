"""The programs on this host that may be the job. Nothing here pauses or signals a process."""

from __future__ import annotations

import os
import re
from collections.abc import Collection, Mapping, Sequence
from functools import cache

from hangscope.collectors.hosts.messages import Likeness, Offer, Scope
from hangscope.collectors.live import discovery, identity
from hangscope.collectors.live.member import Member
from hangscope.collectors.live.table import Limit
from hangscope.collectors.redact import Redactor
from hangscope.model.ranks import RankSet
from hangscope.system import procfs

_FRAMEWORK = re.compile(r"libtorch|libtpu|libjax|_jax\.|xla_extension|libnccl|libmpi")
_MOST_OFFERS = 50
_LONGEST_COMMAND = 70


def process_table() -> str:
    """Return an id that is equal for collectors that see the same processes."""
    boot = procfs.read("/proc/sys/kernel/random/boot_id").strip()
    return f"{boot} {procfs.link('/proc/self/ns/pid')}" if boot else os.urandom(8).hex()


def find_programs(scope: Scope) -> list[list[Member]]:
    return [_on_this_host(job) for job in discovery.find_jobs(_limit(scope))]


def offers_of(jobs: list[list[Member]], scope: Scope) -> list[tuple[Offer, list[Member]]]:
    """Return an offer and its processes for each job that fits `scope`, the likeliest first."""
    offers = [(_offer(job), job) for job in jobs]
    if scope.match is not None:
        pattern = re.compile(scope.match)
        offers = [(o, job) for o, job in offers if any(map(pattern.search, _names(o, job)))]
    return sorted(offers, key=lambda pair: -pair[0].likeness)[:_MOST_OFFERS]


def _names(offer: Offer, job: Sequence[Member]) -> list[str]:
    return [*(" ".join(m.command) for m in job), *filter(None, (offer.meeting_point, offer.step))]


def _limit(scope: Scope) -> Limit | None:
    if scope.slurm_jobs:
        return _of_slurm_job(scope.slurm_jobs)
    if scope.is_ray_node and (raylet := _own_raylet()):
        return lambda _, ancestors: raylet in ancestors
    return None


def _of_slurm_job(ids: Sequence[str]) -> Limit:
    # What ssh starts within a job, as DeepSpeed does, has its cgroup and none of its variables.
    # Since Slurm 26.05 that is named by no job id, but this step lies in it too.
    own = re.findall(r"(/[^/\n]+/)step_", procfs.read("/proc/self/cgroup"))
    names = [*(f"/job_{number}/" for number in ids), *own]
    cgroup = re.compile("|".join(map(re.escape, names)))
    node, cluster = os.environ.get("SLURMD_NODENAME"), _cluster(os.environ)

    def belongs(pid: int, ancestors: Collection[int]) -> bool:
        variables = procfs.environment(pid)
        if variables.get("SLURM_JOB_ID") in ids:
            # Nodes can share a machine, even those of two clusters, which both count from job 1.
            is_foreign = cluster and _cluster(variables) not in ("", cluster)
            return node in (None, variables.get("SLURMD_NODENAME")) and not is_foreign
        # Apptainer's --cleanenv leaves no variable either, and a site may use no cgroups.
        if cgroup.search(procfs.read(f"/proc/{pid}/cgroup")):
            return True
        return "SLURM_JOB_ID" not in variables and any(job_of(a) in ids for a in ancestors)

    @cache
    def job_of(pid: int) -> str | None:
        """Return the Slurm job id in a process's title, if that process is a slurmstepd."""
        is_daemon = (stat := procfs.stat(pid)) and stat.name == "slurmstepd"
        found = re.search(r"\[(\d+)[.+]", " ".join(procfs.command(pid))) if is_daemon else None
        return found[1] if found else None

    return belongs


def _cluster(variables: Mapping[str, str]) -> str:
    """Return the cluster's name. A step added to a running job has only the second variable."""
    name = variables.get("SLURM_CLUSTER_NAME") or variables.get("SLURM_WORKING_CLUSTER", "")
    return name.partition(":")[0]


def _own_raylet() -> int | None:
    stat = procfs.stat(os.getppid())
    while stat and stat.name != "raylet":
        stat = procfs.stat(stat.parent)
    return stat.pid if stat else None


def _is_near(member: Member) -> bool:
    return member.network == procfs.link("/proc/self/ns/net")


def _on_this_host(job: list[Member]) -> list[Member]:
    """Keep only the job's processes in our network namespace, if any rank is among them.

    Those in another namespace then count as another host's.
    """
    near = [member for member in job if _is_near(member)]
    return near if any(member.role == "rank" for member in near) else job


def _offer(job: Sequence[Member]) -> Offer:
    ranks = [member for member in job if member.role == "rank"]
    first = next((m for m in (*ranks, *job) if m.is_python), job[0])
    # A spawned rank's command says nothing; its parent's does.
    named = next((m for m in job if m.is_python and not m.is_multiprocessing_child), first)
    named = named if first.is_multiprocessing_child else first
    ray = next((member.ray for member in job if member.ray and member.ray.job), None)
    redactor = Redactor()
    redactor.learn(named.environment.items())
    redactor.learn_command(named.command)
    words = redactor.command(named.command) or [named.stat.name]
    words = [word.rpartition("/")[2] for word in words]
    return Offer(
        likeness=_likeness(job, first, has_ranks=bool(ranks)),
        command=" ".join(words)[:_LONGEST_COMMAND],
        program=_program(words),
        pids=[member.pid for member in ranks or [first]],
        ranks=RankSet(member.rank for member in ranks if member.rank is not None),
        world_size=first.world_size,
        meeting_point=redactor.address(identity.meeting_point(first) or "") or None,
        step=f"Ray job {ray.job}" if ray else _step(first.environment),
        is_ray=ray is not None,
        is_formed=any(member.world for member in ranks),
        is_near=_is_near(first),
    )


def _likeness(job: Sequence[Member], first: Member, *, has_ranks: bool) -> Likeness:
    owner = procfs.fields(f"/proc/{first.pid}/status").get("Uid", "").split()[:1]
    if first.is_denied and owner != [str(os.getuid())]:
        return Likeness.PYTHON  # another user's is taken only when it is asked for
    if (
        has_ranks
        or any(m.ray and m.ray.job for m in job)
        or any(member.is_launcher and member.is_python for member in job)
    ):
        return Likeness.DISTRIBUTED
    libraries = (name for m in job if m.is_python for name in procfs.libraries(m.pid))
    return Likeness.FRAMEWORK if any(map(_FRAMEWORK.match, libraries)) else Likeness.PYTHON


def _program(words: Sequence[str]) -> str:
    if words[0].startswith("ray::"):
        return words[0].partition(".")[0]  # an actor's title also names the method that it is in
    scripts = [word for word in words if word.endswith(".py")]
    modules = [word for option, word in zip(words, words[1:], strict=False) if option == "-m"]
    return (scripts or modules[-1:] or words)[0]


def _step(variables: Mapping[str, str]) -> str | None:
    job, step = variables.get("SLURM_JOB_ID"), variables.get("SLURM_STEP_ID")
    return f"step {job}.{step}" if job and step else None
