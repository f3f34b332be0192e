"""The verdict on a job in which no cause was found."""

from __future__ import annotations

from hangscope.analyzers import gpus, idle, post_mortem, wording
from hangscope.analyzers.actor import GONE, Actor
from hangscope.analyzers.calls import waits_for_device
from hangscope.analyzers.causes.ranks.stalled import is_transferring
from hangscope.analyzers.graph import Meeting, WaitGraph
from hangscope.analyzers.job import Job
from hangscope.analyzers.motion import Motion
from hangscope.diagnosis import Status


def state_of(job: Job, graph: WaitGraph) -> tuple[Status, str]:
    if job.is_post_mortem:
        return "inconclusive", post_mortem.summary(job)
    leads = [lead for lead in job.leads if lead.process.state not in GONE]
    if not job.leads:
        return "inconclusive", "the capture holds no process"
    if not leads:
        return "inconclusive", "the job ended during the capture"
    who = wording.subject(leads)
    if any(lead.motion is Motion.ADVANCING and lead.issued_collectives for lead in leads):
        return "healthy", f"{who.is_} advancing and completing collectives"
    if unread := [lead for lead in leads if not lead.frames or lead.motion is Motion.UNKNOWN]:
        return "inconclusive", f"{wording.subject(unread)} could not be read"
    ends = graph.ends()
    actors = [end for end in ends if isinstance(end, Actor)]
    if any(isinstance(end, Meeting) and is_transferring(end) for end in ends):
        return "healthy", f"{who.is_} exchanging data"
    # Past a watchdog's timeout, using a core at one line no longer passes for progress.
    spins_count = not job.is_overdue
    if spins_count and (on_gpu := list(filter(gpus.awaits_computing_gpu, leads))):
        return "healthy", f"{wording.subject(on_gpu).waits} for a GPU that is computing"
    if working := [a for a in actors if _is_working(a, spins_count)]:
        is_advancing = any(actor.motion is Motion.ADVANCING for actor in working)
        doing = "advancing" if is_advancing else "computing"
        return "healthy", f"{wording.subject(working).is_} {doing}, and nothing is stuck behind it"
    if servers := [actor for actor in (*leads, *actors) if idle.is_serving(actor)]:
        return "healthy", f"{wording.subject(servers[:1]).is_} a server, waiting for requests"
    if any(a.process.has_attended_terminal and idle.is_reading_input(a) for a in actors):
        return "healthy", f"{who.is_} waiting for input at its terminal"
    is_served = any(lead.motion is Motion.POLLING and lead.wakes_in is None for lead in leads)
    if is_served and actors and all(map(idle.is_sleeping, actors)) and not job.is_overdue:
        return "healthy", f"{who.is_} being served by {wording.subject(actors)}, between sleeps"
    if all(map(idle.is_sleeping, leads)) and not job.is_overdue:
        return "healthy", f"{who.is_} in a sleep of {who.verb('its', 'their')} own"
    if job.unseen and graph.meetings:
        return "inconclusive", f"{who.waits} for {job.unseen.phrase()}, which could not be seen"
    return "inconclusive", f"{who.is_} not advancing, and no cause was found"


def _is_working(actor: Actor, spins_count: bool) -> bool:
    is_computing = spins_count and actor.motion is Motion.SPINNING and not waits_for_device(actor)
    return is_computing or actor.motion is Motion.ADVANCING
