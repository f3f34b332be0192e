import tracemalloc

import pytest
from hypothesis import given
from hypothesis import strategies as st

from hangscope.model.ranks import RankSet

# Near each other and far apart, since a mask begins at its lowest rank and a long one is packed.
sets = st.sets(st.integers(0, 200) | st.integers(9000, 9100))


def test_prints_as_ranges():
    ranks = RankSet.span(0, 512) - RankSet.of(77)
    assert (str(ranks), ranks.phrase()) == ("0-76,78-511", "ranks 0-76,78-511")
    assert RankSet(range(0, 16000, 2)).phrase() == "8000 ranks (0,2,…)"


@given(sets, sets)
def test_behaves_as_a_set(a, b):
    x, y = RankSet(a), RankSet(b)
    assert (list(x | y), list(x & y), list(x - y)) == (sorted(a | b), sorted(a & b), sorted(a - b))
    assert (len(x), x.stop, RankSet.parse(str(x))) == (len(a), max(a, default=-1) + 1, x)
    assert {rank for rank in (-1, 7, 10**9, *a, *b) if rank in x} == a
    assert len({x - y, RankSet(a - b)}) == len({x & y, RankSet(a & b)}) == 1
    assert (x == y) == (a == b)


def test_small_groups_of_a_large_job_take_little_memory():
    tracemalloc.start()
    groups = [RankSet.parse(f"{first}-{first + 7}") for first in range(1_000_000, 1_008_000, 8)]
    used, _ = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert used < 1000 * len(groups)


@pytest.mark.parametrize("text", ["x", "3-1", "-1", "1,,2", "0-99999999999"])
def test_refuses_what_is_no_list_of_ranks(text):
    with pytest.raises(ValueError):
        RankSet.parse(text)
