"""Why ranks parted: the test, loop or size that steered them, and the values that it reads."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from itertools import chain
from typing import NamedTuple

from msgspec.structs import replace

from hangscope.analyzers import wording
from hangscope.analyzers.calls import Source
from hangscope.analyzers.graph import WaitGraph
from hangscope.analyzers.label import Label
from hangscope.analyzers.liveness import State
from hangscope.analyzers.roots import Root
from hangscope.frames import has_own_code
from hangscope.model.capture import Frame
from hangscope.model.diagnosis import Difference
from hangscope.model.variables import Guard, Operand
from hangscope.patterns import bare_name
from hangscope.plugins.collectives.comparison import Comparison, Contrast
from hangscope.plugins.collectives.mismatch import Divergence
from hangscope.plugins.collectives.ways import Fork, Way, ways_of

_PARTED = ("collective-mismatch", "uneven-work", "collective-cycle", "rendezvous-incomplete")
_JUMPS = ("return", "continue", "break", "raise")
_SIZED = ("for", "while", "argument")
_MOST_KEPT, _MOST_PARAMETERS = 8, 2
# What adds to a value's doubt: being handed down as an argument; a guard over both ways; no guard.
_HANDED_DOWN, _SHARED, _BY_CHANCE = 2, 4, 8


class _Candidate(NamedTuple):
    doubt: int
    contrast: Contrast
    fork: Fork | None = None  # whose outcome it decides


def give_reason(label: Label, root: Root, graph: WaitGraph) -> None:
    """Add to a label what sets its culprits apart, and word it by the guard that reads that."""
    is_apt = label.code in (*_PARTED, "rank-absent") and root.state is not State.ADVANCING
    if not is_apt or label.is_explained or (ways := ways_of(root, graph)) is None:
        return
    odd, usual = ways
    comparison = Comparison(odd.threads, usual.threads)
    forks = [*usual.forks(odd), *odd.forks(usual)]
    is_sized = odd.differs_only_in_size(usual)
    found = sorted(_candidates(comparison, forks, is_sized), key=lambda own: own.doubt)
    best, by_rank = _deciding(found), _test_of_rank(forks, found)
    if by_rank and not (best and best.fork and best.fork.is_users):
        label.deciding = by_rank.guard.kind  # and the source says it all
        if by_rank.way.call and label.deciding in _JUMPS:
            label.help = [_agree_on(by_rank, by_rank.way.call.label)]
        return
    if best is None and label.code == "rank-absent":
        return  # a rank that is only late differs in all that it has yet to work out
    found = [own for own in found if not own.contrast.is_identity]
    if best and best.fork:
        # Beside a cause, counts and losses would only distract.
        rest = (own for own in found if own.fork or own.contrast.doubt < 3)
        found = [best, *_lost_operands(comparison, best.fork), *rest]
        _word(label, root, odd, usual, best.fork, best.contrast)
    elif only := _only_way_past(usual, forks):
        found[:0] = _lost_operands(comparison, only)
        _word_without_values(label, root, odd, usual, only)
    if label.deciding and isinstance(root.place, Divergence):  # the source says more than records
        label.evidence = [line for line in label.evidence if line != root.place.step]
    label.differences = _differences(comparison, found)
    label.evidence += _modules(odd, usual)
    _name_unused_parameters(label, odd, usual)


def settle_early_stop(found: Divergence) -> None:
    """Of two equal sides in uneven work, blame the one that a value shows to have broken off."""
    is_tie = len(found.sides) == 2 and len(found.suspects) == sum(map(len, found.sides))
    is_read = all(any(thread.process.variables for thread in side) for side in found.sides)
    if not (is_tie and is_read and found.label.code == "uneven-work"):
        return
    one, other = (Way(dict(side)) for side in found.sides)
    forks = [*one.forks(other), *other.forks(one)]
    candidates = _candidates(Comparison(one.threads, other.threads), forks, is_sized=False)
    best = _deciding(sorted(candidates, key=lambda own: own.doubt))
    if best and best.fork and best.fork.guard.kind == "break":
        found.suspects = (other if best.fork.way is one else one).threads


def _deciding(found: Sequence[_Candidate]) -> _Candidate | None:
    """Return the value that most likely parted the ranks, of those that a guard reads.

    A flag such as `is_main_process` comes last, since it differs in a healthy job too.
    """
    read = [own for own in found if own.fork and own.doubt < _BY_CHANCE]
    flags = (own for own in read if own.contrast.is_flag and own.fork and not own.fork.is_users)
    return next(chain((own for own in read if not own.contrast.is_identity), flags), None)


def _test_of_rank(forks: Sequence[Fork], found: Sequence[_Candidate]) -> Fork | None:
    """Return a guard of the user's that only some ranks pass, by their number."""
    seen = (own.fork for own in found if own.contrast.is_identity and own.fork)
    named = (fork for fork in forks if fork.is_own and fork.guard.tests_rank)
    return next((f for f in chain(seen, named) if f.is_users and f.guard.kind not in _SIZED), None)


def _candidates(
    comparison: Comparison, forks: Sequence[Fork], is_sized: bool
) -> Iterator[_Candidate]:
    """Yield each value that sets the ways apart, with the doubt that it is what parted them."""
    for fork, decided, remote in _roles(forks, is_sized) if comparison else ():
        guard = fork.guard
        # Much of a framework's state only says which phase a rank is in.
        for operand in (o for o in guard.operands if fork.is_users or _is_plain(o, guard)):
            for found in comparison.of(operand, fork.frame.file, guard.scope):
                if _is_pertinent(found, operand, decided or fork, is_direct=not remote):
                    doubt = found.doubt + (not found.is_agreed) + operand.distance + remote
                    doubt += found.depth + (found.doubt == 1 and guard.kind not in _SIZED)
                    yield _Candidate(doubt, found, decided)
    yield from _by_comparison(comparison, forks)


def _by_comparison(comparison: Comparison, forks: Sequence[Fork]) -> Iterator[_Candidate]:
    """Yield whatever else differs, the more doubtful the further it is from any frame or guard."""
    read = {
        o.steps[-1] for f in forks for o in f.guard.operands if f.is_users or _is_plain(o, f.guard)
    }
    moot = {o.steps[-1] for f in forks for o in f.guard.operands if f.is_moot}
    for found in comparison.everything():
        first, *_, last = Operand(found.name).steps * 2
        # Rank 0 logs, saves and launches, and a library's own state changes from phase to phase.
        is_remote = found.depth > 1 or first not in comparison.users_names
        is_noise = "._" in found.name or (comparison.has_first_rank_alone and is_remote)
        if found.has_other_keys:
            yield _Candidate(_BY_CHANCE, found)
        elif last not in moot and (last in read or not is_noise):
            is_count = found.doubt == 3
            doubt = found.doubt + found.depth + 2 * (last not in read) + 3 * is_count
            yield _Candidate(_BY_CHANCE + doubt, found)


def _is_plain(operand: Operand, guard: Guard) -> bool:
    """Whether a guard itself tests this public value, and a rank that fails it goes on."""
    return not operand.distance and "._" not in operand.path and guard.kind != "raise"


def _roles(forks: Sequence[Fork], is_sized: bool) -> Iterator[tuple[Fork, Fork | None, int]]:
    """Yield each guard with the fork that its operands may have decided, and the doubt of that.

    The arguments of the user's call may decide a guard further in, which reads a parameter.
    """
    inner: tuple[Fork, Frame] | None = None  # that guard, and the frame whose parameter leads to it
    for fork in forks:
        guard, is_users = fork.guard, fork.is_users
        inner = inner if inner and inner[0].way is fork.way else None
        decided, remote = (fork, 0) if fork.is_own else (None, _SHARED)
        if guard.kind == "argument":
            decided, remote = (fork, 0) if is_sized else (None, _BY_CHANCE)
            if inner and inner[1] is not fork.frame and is_users:
                decided, remote, inner = inner[0], _HANDED_DOWN, None
            elif inner and inner[1] is not fork.frame and not has_own_code([inner[1]]):
                inner = None  # a library hands one value down through many tests
        is_handed = any(operand.is_parameter for operand in guard.operands)
        if decided and not inner and is_handed and (is_users or guard.kind in ("for", "while")):
            inner = decided, fork.frame
        if (is_users or guard.kind != "passed") and not fork.is_moot:
            yield fork, decided, remote


def _is_pertinent(found: Contrast, operand: Operand, fork: Fork, *, is_direct: bool) -> bool:
    """Whether a guard's outcome may depend on a value, which is its operand or a part of that."""
    if found.depth:  # an object's counts and private state change as soon as a rank moves on
        is_loop = fork.guard.kind == "for"
        is_near = fork.is_users or (is_loop and is_direct and not operand.distance)
        is_apt = found.doubt < 3 and not (is_loop and found.is_flag) and not fork.guard.tests_rank
        is_apt &= found.depth == 1 or not is_direct or fork.guard.kind in _SIZED
        below = found.name[len(operand.path) :]  # of which an item does not say how many there are
        return is_near and is_apt and "._" not in below and not (is_loop and "[" in below)
    if found.is_identity:
        return is_direct and operand.distance < 2
    return not (operand.is_counter and found.doubt > 1) and (is_direct or found.is_agreed)


def _only_way_past(usual: Way, forks: Sequence[Fork]) -> Fork | None:
    """Return the guard by which a rank can miss the others' call, if there is just one.

    A loop counts only if it has no other, since its length would mostly show.
    """
    own = [fork for fork in forks if fork.is_own and fork.guard.kind != "passed"]
    own = [fork for fork in own if fork.is_users] or own
    tests = [fork for fork in own if fork.guard.kind not in ("for", "while")] or own
    return (
        tests[0] if len({fork.location for fork in tests}) == 1 and tests[0].way is usual else None
    )


def _lost_operands(comparison: Comparison, fork: Fork) -> list[_Candidate]:
    """Return what a guard tests, if one side has left its function."""
    direct = (operand for operand in fork.guard.operands if not operand.distance)
    lost = (comparison.lost(operand, fork.frame.file, fork.guard.scope) for operand in direct)
    return [_Candidate(0, contrast, fork) for contrast in lost if contrast][:1]


def _differences(comparison: Comparison, found: Sequence[_Candidate]) -> list[Difference]:
    """Return the first few, without those that are the same thing by another name."""
    kept: dict[object, Difference] = {}
    for _, contrast, fork in found:
        if len(kept) == _MOST_KEPT:
            break
        difference = replace(comparison.describe(contrast), location=fork and fork.location)
        word = contrast.is_flag and contrast.name.rpartition(".")[2]  # flags are alike by chance
        kept.setdefault((word, *difference.values), difference)
    return list(kept.values())


def _word(label: Label, root: Root, odd: Way, usual: Way, fork: Fork, contrast: Contrast) -> None:
    """Word the summary and the advice by the guard whose value differs."""
    label.deciding = kind = fork.guard.kind
    label.is_explained, label.shown = True, fork.way.first
    call = fork.way.call or usual.call or odd.call
    assert call
    name = contrast.name
    if kind == "argument":
        advice = f"give `{name}` the same size on every rank, or pad what {call.label} is given"
    elif not fork.is_users:
        advice = f"`{name}` must be the same on every rank, since {fork} depends on it"
        if contrast.is_identity:
            advice = f"only some ranks get past {fork}, so what it calls must make no collective"
    elif kind in ("for", "while"):
        advice = f"every rank must go round {fork} alike, so they must agree on `{name}`"
    else:
        advice = _agree_on(fork, call.label)
    label.help = [advice]
    _say_who_strayed(label, root, odd, usual, fork)


def _word_without_values(label: Label, root: Root, odd: Way, usual: Way, fork: Fork) -> None:
    label.deciding = kind = fork.guard.kind
    if usual.call is None or kind in _SIZED:
        return
    how = f"the `{kind}` under {fork}" if kind in _JUMPS else str(fork)
    how = f"an error that {fork} catches" if kind == "try" else how
    label.evidence.insert(
        0, f"{how} can skip this {usual.call.label}; no value shows whether it did"
    )
    if fork.is_users:
        label.help = [_agree_on(fork, usual.call.label)]
    if usual.call.source is not Source.BACKWARD:  # which an unused parameter skips too
        _say_who_strayed(label, root, odd, usual, fork)


def _agree_on(fork: Fork, call: str) -> str:
    if fork.guard.kind == "try":
        return f"no rank may skip {call} alone: raise the error in {fork}, or have all ranks skip"
    advice = f"all ranks must take {fork} alike: agree on its test first"
    return (
        advice
        if fork.guard.kind in ("break", "passed")
        else f"{advice}, or make the {call} in either case"
    )


def _say_who_strayed(label: Label, root: Root, odd: Way, usual: Way, fork: Fork) -> None:
    other = usual if fork.way is odd else odd
    is_either = any(own.is_own and own.location == fork.location for own in other.forks(fork.way))
    is_clear = set(root.culprits) == set(odd.threads) and fork.is_own and not is_either
    if fork.guard.kind == "passed":
        return
    if not (is_clear and label.code in ("collective-mismatch", "rank-absent") and fork.way.call):
        return
    own = [frame for frame in fork.way.frames if has_own_code([frame])]
    function = bare_name(fork.frame if fork.frame in own or not own else own[-1])
    what = f"{'made an extra' if fork.way is odd else 'skipped the'} {fork.way.call.label}"
    label.summary = lambda who, _: f"{who} {what}" + f" in {function}" * (function != "<module>")


def _modules(odd: Way, usual: Way) -> Iterator[str]:
    inside = [
        way
        for way in (odd, usual)
        if way.variables.module.strip("0123456789") and way.is_still_there
    ]
    if inside and odd.variables.module != usual.variables.module:
        yield "; ".join(
            f"{wording.subject(way.threads).is_} in the module `{way.variables.module}`"
            for way in inside
        )


def _name_unused_parameters(label: Label, odd: Way, usual: Way) -> None:
    theirs = usual.variables.without_gradient
    unused = [name for name in odd.variables.without_gradient if name not in theirs]
    is_of_backward = usual.call is not None and usual.call.source is Source.BACKWARD
    if unused and (is_of_backward or odd.differs_only_in_size(usual)):
        names = ", ".join(f"`{name}`" for name in unused[:_MOST_PARAMETERS])
        more = f" and {len(unused) - _MOST_PARAMETERS} more" * (len(unused) > _MOST_PARAMETERS)
        label.evidence.insert(
            0, f"{wording.subject(odd.threads).has} no gradient for {names}{more}"
        )
        other = (
            "give DDP `find_unused_parameters=True`" if is_of_backward else "send zeros for them"
        )
        label.help = [f"use those on every rank, or {other}"]
