"""The solver, against a reference that tries every set of nodes."""

from itertools import combinations

from hypothesis import given, settings
from hypothesis import strategies as st

from hangscope.analyzers.liveness import Basis, Liveness, State, Wait

NODES = range(6)
waits = st.builds(
    Wait,
    st.lists(st.sampled_from(NODES), min_size=1, max_size=3),
    basis=st.sampled_from(Basis),
    needs_all=st.booleans(),
    is_demanding=st.booleans(),
)
own_states = st.sampled_from([State.ADVANCING, State.IDLE, State.UNKNOWN, *[State.STUCK] * 3])
graphs = st.tuples(*[st.tuples(own_states, st.lists(waits, max_size=2))] * len(NODES))


def solve(graph):
    return Liveness(NODES[: len(graph)], lambda node: graph[node][0], lambda node: graph[node][1])


def least_closed_set(graph, seeds, counts):
    def is_closed(chosen):
        return seeds <= chosen and not any(
            counts(wait) and (all if wait.needs_all else any)(on in chosen for on in wait.on)
            for node in set(NODES) - chosen
            for wait in graph[node][1]
        )

    subsets = (set(some) for size in range(len(NODES) + 1) for some in combinations(NODES, size))
    return next(filter(is_closed, subsets))


@given(graphs)
@settings(max_examples=400)
def test_agrees_with_brute_force(graph):
    def whose(state):
        return {node for node in NODES if graph[node][0] is state}

    advancing = least_closed_set(graph, whose(State.ADVANCING), lambda w: w.basis != Basis.GUESSED)
    idle = least_closed_set(
        graph,
        advancing | whose(State.IDLE),
        lambda wait: wait.basis != Basis.GUESSED and not wait.is_demanding,
    )
    unknown = least_closed_set(graph, idle | whose(State.UNKNOWN), lambda _: True)
    sets = {State.ADVANCING: advancing, State.IDLE: idle, State.UNKNOWN: unknown}
    expected = [next((s for s in sets if node in sets[s]), State.STUCK) for node in NODES]
    assert list(map(solve(graph).state, NODES)) == expected


def state_of_waiter(**how):
    graph = [(State.STUCK, [Wait([1, 2], **how)]), (State.ADVANCING, []), (State.STUCK, [])]
    return solve(graph).state(0)


def test_a_collective_needs_all_and_a_queue_any():
    assert state_of_waiter(needs_all=True) is State.STUCK
    assert state_of_waiter(needs_all=False) is State.ADVANCING


def test_a_guess_proves_neither_health_nor_deadlock():
    assert state_of_waiter(needs_all=False, basis=Basis.GUESSED) is State.UNKNOWN


def test_a_long_chain_needs_no_recursion():
    last = 50_000
    liveness = Liveness(
        [0], lambda n: State.ADVANCING if n == last else State.STUCK, lambda n: [Wait([n + 1])]
    )
    assert (liveness.state(0), liveness.source(0)) == (State.ADVANCING, last)
