"""The communication rows of ByteDance-Seed/StragglerAnalysis, as captures."""

from pathlib import Path

from hangscope.collectors.files.recorded import recorded_process
from hangscope.model.capture import Capture, Group, Host
from hangscope.model.ranks import RankSet
from hangscope.model.timing import ROW, History, OperationKind

FOLDER = Path(__file__).parents[2] / "shared" / "stragglers"
_COLLECTIVES = {
    "params-all-gather": ("data", "all_gather"),
    "grads-reduce-scatter": ("data", "reduce_scatter"),
    "embedding-grads-all-reduce": ("embedding", "all_reduce"),
    "optimizer-clip-main-grad": ("pipeline", "all_reduce"),
}
_STEPS = {"forward-send": 1, "backward-recv": 1, "forward-recv": -1, "backward-send": -1}


def capture_of(name, *, has_durations=True, skew=0.0):
    """Each rank's clock is ahead by `skew` times its number."""
    import pandas

    rows = pandas.read_parquet(FOLDER / f"trace-{name}.parquet")
    rows["rank"] = rows["rank"].rank(method="dense").astype(int) - 1  # one of each tensor group
    # Its steps were sampled, and each begins at 0.
    lengths = (rows.start_ts + rows.duration).groupby(rows.step).max()
    rows["start"] = rows.start_ts + rows.step.map(lengths.cumsum() - lengths)
    rows = rows[rows.optype.isin([*_COLLECTIVES, *_STEPS])].sort_values("start", kind="stable")
    places = rows.groupby("rank")[["dp_rank", "stage"]].first()
    processes = []
    for rank, own in rows.groupby("rank"):
        replica, stage = places.loc[rank]
        pipeline = list(places[places.dp_rank == replica].sort_values("stage").index)
        members = {"data": places[places.stage == stage].index, "pipeline": pipeline}
        members["embedding"] = [pipeline[0], pipeline[-1]]
        process = recorded_process("dump", rank=rank, world_size=len(places))
        process.groups = [
            Group(group, RankSet(ranks), "nccl", is_queued=True) for group, ranks in members.items()
        ]
        process.history = _history(own, stage, skew * rank, has_durations)
        processes.append(process)
    return Capture([Host("")], processes)


def _history(rows, stage, ahead, has_durations):
    kinds, counts, packed, last = {}, {}, [], rows.start.max()
    for row in rows.itertuples():
        if row.optype in _STEPS:
            kind = OperationKind("pipeline", row.optype[-4:], int(stage) + _STEPS[row.optype])
        else:
            kind = OperationKind(*_COLLECTIVES[row.optype])
            counts[kind.group] = counts.get(kind.group, 0) + 1
        times = row.start - last, row.start + row.duration - last
        duration = row.duration if has_durations else float("nan")
        number = kinds.setdefault(kind, len(kinds))
        packed.append(ROW.pack(number, counts.get(kind.group, 0), *times, duration))
    return History(list(kinds), b"".join(packed), last + ahead)
