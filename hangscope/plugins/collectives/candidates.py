"""Which of the values that set two ways apart is the likeliest to have parted them."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from itertools import chain
from typing import NamedTuple

from msgspec.structs import replace

from hangscope.frames import has_own_code
from hangscope.model.capture import Frame
from hangscope.model.diagnosis import Difference
from hangscope.model.variables import Guard, Operand
from hangscope.plugins.collectives.comparison import Comparison, Contrast
from hangscope.plugins.collectives.ways import Fork, Way

SIZED = ("for", "while", "argument")  # the guards that go by a size, and not by a test
_MOST_KEPT = 8
# What adds to a value's doubt: being handed down as an argument; a guard over both ways; no guard.
_HANDED_DOWN, _SHARED, _BY_CHANCE = 2, 4, 8


class Candidate(NamedTuple):
    doubt: int
    contrast: Contrast
    fork: Fork | None = None  # whose outcome it decides


def ranked(
    comparison: Comparison, forks: Sequence[Fork], *, is_sized: bool = False
) -> list[Candidate]:
    """Return each value that sets the ways apart, the least doubtful first.

    `is_sized` says that both have made the same call, with inputs of different sizes.
    """
    found = chain(_by_guards(comparison, forks, is_sized), _by_comparison(comparison, forks))
    return sorted(found, key=lambda own: own.doubt)


def deciding(found: Sequence[Candidate]) -> Candidate | None:
    """Return the value that most likely parted the ranks, of those that a guard reads.

    A flag such as `is_main_process` comes last, since it differs in a healthy job too.
    """
    read = [own for own in found if own.fork and own.doubt < _BY_CHANCE]
    flags = (own for own in read if own.contrast.is_flag and own.fork and not own.fork.is_users)
    return next(chain((own for own in read if not own.contrast.is_identity), flags), None)


def guard_on_rank(forks: Sequence[Fork], found: Sequence[Candidate]) -> Fork | None:
    """Return a guard of the user's that only some ranks pass, by their number."""
    seen = (own.fork for own in found if own.contrast.is_identity and own.fork)
    named = (fork for fork in forks if fork.is_own and fork.guard.tests_rank)
    return next((f for f in chain(seen, named) if f.is_users and f.guard.kind not in SIZED), None)


def _by_guards(
    comparison: Comparison, forks: Sequence[Fork], is_sized: bool
) -> Iterator[Candidate]:
    for fork, decided, remote in _roles(forks, is_sized) if comparison else ():
        guard = fork.guard
        # Much of a framework's state only says which phase a rank is in.
        for operand in (o for o in guard.operands if fork.is_users or _is_plain(o, guard)):
            for found in comparison.of(operand, fork.frame.file, guard.scope):
                if _is_pertinent(found, operand, decided or fork, is_direct=not remote):
                    doubt = found.doubt + (not found.is_agreed) + operand.distance + remote
                    doubt += found.depth + (found.doubt == 1 and guard.kind not in SIZED)
                    yield Candidate(doubt, found, decided)


def _by_comparison(comparison: Comparison, forks: Sequence[Fork]) -> Iterator[Candidate]:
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
            yield Candidate(_BY_CHANCE, found)
        elif last not in moot and (last in read or not is_noise):
            is_count = found.doubt == 3
            doubt = found.doubt + found.depth + 2 * (last not in read) + 3 * is_count
            yield Candidate(_BY_CHANCE + doubt, found)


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
        is_apt &= found.depth == 1 or not is_direct or fork.guard.kind in SIZED
        below = found.name[len(operand.path) :]  # of which an item does not say how many there are
        return is_near and is_apt and "._" not in below and not (is_loop and "[" in below)
    if found.is_identity:
        return is_direct and operand.distance < 2
    return not (operand.is_counter and found.doubt > 1) and (is_direct or found.is_agreed)


def only_way_past(usual: Way, forks: Sequence[Fork]) -> Fork | None:
    """Return the guard by which a rank can miss the others' call, if there is just one.

    A loop counts only if it has no other, since its length would mostly show.
    """
    own = [fork for fork in forks if fork.is_own and fork.guard.kind != "passed"]
    own = [fork for fork in own if fork.is_users] or own
    tests = [fork for fork in own if fork.guard.kind not in ("for", "while")] or own
    return (
        tests[0] if len({fork.location for fork in tests}) == 1 and tests[0].way is usual else None
    )


def lost_operands(comparison: Comparison, fork: Fork) -> list[Candidate]:
    """Return what a guard tests, if one side has left its function."""
    direct = (operand for operand in fork.guard.operands if not operand.distance)
    lost = (comparison.lost(operand, fork.frame.file, fork.guard.scope) for operand in direct)
    return [Candidate(0, contrast, fork) for contrast in lost if contrast][:1]


def differences(comparison: Comparison, found: Sequence[Candidate]) -> list[Difference]:
    """Return the first few, without those that are the same thing by another name."""
    kept: dict[object, Difference] = {}
    for _, contrast, fork in found:
        if len(kept) == _MOST_KEPT:
            break
        difference = replace(comparison.describe(contrast), location=fork and fork.location)
        word = contrast.is_flag and contrast.name.rpartition(".")[2]  # flags are alike by chance
        kept.setdefault((word, *difference.values), difference)
    return list(kept.values())
