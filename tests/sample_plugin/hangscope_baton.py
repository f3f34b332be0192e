"""Teaches hangscope who waits for a baton, and who holds it."""

from hangscope.plugins import api

TAKE = api.FramePattern("baton.py", "take")


class AwaitedBaton(api.Record):
    name: str
    holder: int  # the id of a thread


AWAITED = api.FactKind("baton.awaited", AwaitedBaton)


def note_batons(sample):
    """Note, for each thread in `take`, the baton that it wants and the thread that has it."""
    python = sample.python
    for thread, frame in sample.frames_in(TAKE):
        baton = python.attributes(frame.variables["self"])
        if holder := sample.threads.get(python.integer(baton["holder"])):
            thread.note(AWAITED, AwaitedBaton(python.string(baton["name"]), holder.tid))


def baton_wait(thread):
    """A thread that wants a baton needs its holder, since no other can give it back."""
    baton = thread.record.fact(AWAITED)
    if baton and (holder := thread.job.thread(thread.process, baton.holder)):
        return api.Wait([holder], f"the baton `{baton.name}`", is_withheld=True)
    return None


def label_deadlock(cycle, graph):
    """Name a cycle in which each thread waits for a baton."""
    batons = [thread.record.fact(AWAITED) for thread in cycle.members]
    if not all(batons):
        return None
    names = " and ".join(sorted(f"`{baton.name}`" for baton in batons))
    advice = ["take the batons in the same order everywhere"]
    return api.Label("baton-deadlock", f"threads wait for each other's batons {names}", advice)


PLUGIN = api.Plugin(
    "baton",
    modules=["baton"],
    facts=[AWAITED],
    readers=api.Readers(threads=[note_batons]),
    rules=api.Rules(
        waits=[api.Rule(api.Clue.LIBRARY, baton_wait)],
        labels=[api.Rule(api.Depth.OWN_WAIT, label_deadlock, api.Cycle)],
    ),
)
