"""Who is who in a log: which global rank a pid, a task, a local rank or a file's name means."""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Hashable, Iterable, Sequence

from hangscope.collectors.files.logs.notes import Note, Speaker
from hangscope.model.capture import ABORTED
from hangscope.model.ranks import MAX_RANK

_NAMED_RANK = re.compile(r"(?i)(?<![a-z])(?<!local[_-])(?<!node[_-])rank[_=-]?(\d{1,6})(?!\d)")
_LOCAL_FOLDER = re.compile(r"attempt_\d+/(\d{1,3})/[^/]+$")
_ARGUMENT = re.compile(r"--(local[_-])?rank[= ](\d{1,6})\b")
_WORKER_TITLE = re.compile(r"sglang::scheduler|VLLM::Worker")
_PLACE = re.compile(r"(?<![A-Z])([DPT]P)(\d{1,4})")
_LABELS = ("label", "summary")


def speaker_of_file(name: str) -> Speaker:
    if folder := _LOCAL_FOLDER.search(name):
        return Speaker(local=int(folder[1]))
    ranks = _NAMED_RANK.findall("/".join(name.split("/")[-2:]))
    return Speaker(int(ranks[-1]) if ranks else None)


class Roster:
    def __init__(self, notes: Sequence[Note]) -> None:
        self.pids: dict[int, int] = {}  # by rank
        self.hosts: dict[int, str] = {}
        self.stated_size = _stated_size(notes)
        self._ranks: dict[Hashable, set[int]] = defaultdict(set)
        self._label_stacks(notes)
        _rank_titles(notes)
        launchers = _launchers(notes)
        self._tasks_are_ranks = not launchers and all(
            s.rank == s.task for n in notes if None not in ((s := n.speaker).rank, s.task)
        )
        for note in notes:
            self._learn_from(note)
        hosts = {note.fields["host"] for note in notes if note.kind == "summary"}
        highest = max((n.speaker.rank or 0 for n in notes), default=0)
        largest = max((len({n.fields["pid"] for n in own}) for own in launchers), default=MAX_RANK)
        self._locals_are_ranks = (
            len(launchers) <= 1
            and len(hosts) <= 1
            and all(n.fields["rank"] == n.fields["local"] for n in notes if n.kind == "summary")
            and (bool(hosts) or highest <= largest)
        )
        for own in launchers:
            self._learn_launcher(own)
        self._members_are_ranks = self._may_members_be_ranks(notes)

    def rank_of(self, note: Note) -> int | None:
        """Return the global rank of the process that wrote the note, if it is known."""
        speaker = note.speaker
        rank = _first(
            speaker.rank,
            self.by_pid(note.number("pid") if note.stacks else speaker.pid, note),
            self._only(("local", speaker.task, speaker.host, speaker.local)),
            self.by_local(speaker.local),
            self.by_task(speaker.task),
            note.number("member") if self._members_are_ranks and _is_own_tag(note) else None,
        )
        return rank if rank is not None and rank < MAX_RANK - 1 else None

    def by_pid(self, pid: int | None, note: Note) -> int | None:
        """Return the rank that has `pid`, if just one does.

        Pids repeat across hosts, so those that the note's own writer named are tried first.
        """
        places = (_writer(note), note.speaker.host, "")
        return _first(*(self._only(("pid", place, pid)) for place in places))

    def by_local(self, local: int | None) -> int | None:
        return local if self._locals_are_ranks else None

    def by_task(self, task: int | None) -> int | None:
        return task if self._tasks_are_ranks else None

    def _only(self, key: Hashable) -> int | None:
        ranks = self._ranks.get(key, ())
        return next(iter(ranks)) if len(ranks) == 1 else None

    def _add(self, rank: int | None, pid: int | None, host: str, note: Note) -> None:
        if rank is None or not 0 <= rank < MAX_RANK - 1:
            return
        if pid:
            self.pids[rank] = pid
            for place in (_writer(note), host, ""):
                self._ranks["pid", place, pid].add(rank)
        if host:
            self.hosts[rank] = host

    def _learn_from(self, note: Note) -> None:
        speaker = note.speaker
        if note.kind == "summary":
            self._add(note.number("rank"), note.number("pid"), note.fields["host"], note)
        elif note.kind == "communicator" and note.number("size") == self.stated_size:
            if not self._ranks["pid", speaker.host, speaker.pid]:  # the default group comes first
                self._add(note.number("member"), speaker.pid, speaker.host, note)
        elif speaker.rank is not None:
            pid = note.number("pid") if note.stacks else speaker.pid
            self._add(speaker.rank, pid, self.hosts.get(speaker.rank) or speaker.host, note)
            if speaker.local is not None:
                self._ranks["local", speaker.task, speaker.host, speaker.local].add(speaker.rank)

    def _learn_launcher(self, notes: Sequence[Note]) -> None:
        """Work out the ranks of the pids in one launcher's messages.

        It starts its ranks in order, so their pids ascend. It does not name a rank that has exited.
        """
        pids = sorted({pid for note in notes if (pid := note.number("pid"))})
        anchors = [
            (n.number("pid") or 0, n.number("local") or 0) for n in notes if "local" in n.fields
        ]
        by_order = {pid: index for index, pid in enumerate(pids)}
        first_pid, first_local = anchors[0] if anchors else (0, 0)
        by_distance = {pid: first_local + pid - first_pid for pid in pids}
        is_dense = bool(anchors) and all(0 <= n < 2 * len(pids) for n in by_distance.values())
        is_all = len(pids) == self.stated_size
        candidates = [by_order] * is_all + [by_distance] * is_dense + [by_order] * bool(anchors)
        fitting = (c for c in candidates if all(c.get(pid) == local for pid, local in anchors))
        known = self.by_pid(first_pid, notes[0])
        base = self.by_local(0) if known is None else known - first_local
        host = self.hosts.get(known, "") if known is not None else notes[0].speaker.host
        for pid, local in next(fitting, dict(anchors)).items():
            if base is not None and self._only(("pid", host, pid)) in (None, base + local):
                self._add(base + local, pid, host, notes[0])

    def _may_members_be_ranks(self, notes: Sequence[Note]) -> bool:
        """Return whether the rank within a group that a message gives can be taken as global.

        Before torch 2.2 a timeout gives only that rank, and does not say which group.
        """
        tagged = [note for note in notes if _is_own_tag(note) and note.speaker.rank is None]
        members = {note.number("member") for note in tagged}
        aborted = [
            self.by_pid(note.number("pid"), note)
            for note in notes
            if note.kind == "failed" and note.number("status") == ABORTED
        ]
        return not any(map(is_in_subgroup, tagged)) and set(aborted) - {None} <= members

    @staticmethod
    def _label_stacks(notes: Sequence[Note]) -> None:
        """Set each stack's rank from the line that announces it, its command or its variables."""
        for before, note in zip([None, *notes], notes, strict=False):
            if not note.stacks or note.speaker.rank is not None:
                continue
            found = Speaker(_variable(note, "rank"))
            if argument := _ARGUMENT.search(note.fields.get("command", "")):
                found = (
                    Speaker(local=int(argument[2])) if argument[1] else Speaker(int(argument[2]))
                )
            if before and before.kind in _LABELS and 0 <= note.line - before.line <= 5:
                found = Speaker(before.number("rank"), local=before.number("local"))
                note.fields["fatal"] = "yes"
            note.speaker = note.speaker.over(found)


def is_in_subgroup(note: Note) -> bool:
    name = note.fields.get("group") or note.fields.get("group_id") or "0"
    return name != "0" and note.fields.get("description") != "default_pg"


def _writer(note: Note) -> Hashable:
    return note.file, note.speaker.task, note.speaker.host


def _is_own_tag(note: Note) -> bool:
    return "member" in note.fields and note.kind not in ("communicator", "ras apart", "ras silent")


def _variable(note: Note, name: str) -> int | None:
    values = {frame.integer(name) for stack in note.stacks for frame in stack.frames} - {None}
    return values.pop() if len(values) == 1 else None


def _first(*ranks: int | None) -> int | None:
    return next((rank for rank in ranks if rank is not None), None)


def _stated_size(notes: Iterable[Note]) -> int | None:
    sizes = [
        note.number("size") or (note.number("peers") or 0) + 1
        for note in notes
        if note.kind in ("size", "communicator") or "size" in note.fields
    ]
    return max((size for size in sizes if 1 < size < MAX_RANK), default=None)


def _launchers(notes: Iterable[Note]) -> list[list[Note]]:
    """Group torchrun's notes by launcher. An untagged one ends at its `failed` line."""
    launchers: dict[Hashable, list[Note]] = defaultdict(list)
    failures = 0
    for note in notes:
        if note.kind in ("closing", "failed"):
            tag = note.fields.get("launcher") or failures
            launchers[_writer(note), tag].append(note)
            failures += note.kind == "failed"
    return list(launchers.values())


def _rank_titles(notes: Sequence[Note]) -> None:
    """Give ranks to a server's workers, from the DP, PP and TP indices in their titles."""
    places = {}
    for index, note in enumerate(notes):
        title = note.speaker.title
        if note.stacks and _WORKER_TITLE.search(command := note.fields.get("command", "")):
            title = command
        if title and (found := dict(_PLACE.findall(title))):
            places[index] = tuple(int(found.get(axis, 0)) for axis in ("DP", "PP", "TP"))
    distinct = set(places.values())
    # With attention in data parallel, TP alone numbers all of them.
    has_replicas = len({place[1:] for place in distinct}) < len(distinct)
    stages, width = (1 + max((place[axis] for place in distinct), default=0) for axis in (1, 2))
    for index, (replica, stage, part) in places.items():
        rank = (replica * has_replicas * stages + stage) * width + part
        notes[index].speaker = notes[index].speaker.over(Speaker(rank))
