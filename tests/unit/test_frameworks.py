"""Stacks as the frameworks make them. `make test-frameworks` hangs the real ones."""

import re

import pytest
from built import at, blames, call, capture, rank, thread

from hangscope.frames import user_frames
from hangscope.frameworks import FRAMEWORKS
from hangscope.model.capture import Frame, Process, Sample
from hangscope.plugins.frameworks.stacks import in_use
from hangscope.verdict import diagnose

SOURCE = """\
def main():
    trainer.fit()
    if rank == 0:
        save()
    finish()
"""
FIT, SAVE, FINISH = at(2), at(4), at(5)
LOOPS = "lightning/pytorch/loops"
BACKWARD = "torch/autograd/graph.py:_engine_run_backward"
VLLM_QUEUE = "vllm/distributed/device_communicators/shm_broadcast.py"


def inside(*places):
    named = (place.split(":") for place in places)
    return [Frame(f"/venv/lib/python3.11/site-packages/{f}", 1, name) for f, name in named]


def cause_of(*stacks):
    ranks = [rank(r, len(stacks), *stack, issued=7) for r, stack in enumerate(stacks)]
    (finding,) = diagnose(capture(ranks, SOURCE)).findings
    return finding


def process(pid, frames, parent=0, role="worker", **how):
    return Process("n0", pid, parent, role=role, threads=[thread(pid, frames, **how)])


@pytest.mark.parametrize(
    ("place", "name"),
    [
        ("accelerate/accelerator.py:gather_for_metrics", "accelerator.gather_for_metrics()"),
        ("transformers/trainer.py:evaluate", "trainer.evaluate()"),
        ("lightning/pytorch/trainer/trainer.py:save_checkpoint", "trainer.save_checkpoint()"),
        ("pytorch_lightning/core/module.py:LightningModule.log", "self.log()"),
        ("lightning/fabric/fabric.py:save", "fabric.save()"),
        ("torchmetrics/metric.py:sync", "metric.compute()"),
        ("torch/distributed/checkpoint/state_dict_saver.py:save", "dcp.save()"),
        ("torch/distributed/tensor/_api.py:full_tensor", "full_tensor()"),
        ("deepspeed/runtime/engine.py:save_checkpoint", "engine.save_checkpoint()"),
        ("megatron/core/timers.py:log", "timers.log()"),
    ],
)
def test_names_the_call_that_one_rank_made_alone(place, name):
    waiting = [FINISH, *inside("accelerate/state.py:wait_for_everyone"), call("barrier")]
    finding = cause_of(waiting, [SAVE, *inside(place), call("all_gather")])
    assert f"must call `{name}`, so move it out of the `if` at train.py:3" in finding.help[0]
    assert finding.location.line == SAVE.line


def test_a_rank_can_leave_a_loop_that_is_the_frameworks():
    step = [FIT, *inside(f"{LOOPS}/training_epoch_loop.py:advance"), call("broadcast")]
    after = [FIT, *inside(f"{LOOPS}/fit_loop.py:on_advance_end"), call("barrier")]
    for done in (after, [FINISH, call("barrier")]):
        finding = cause_of(step, done, step)
        assert (finding.code, str(finding.ranks)) == ("uneven-work", "1")
        assert re.match("if its data has run out.*limit_train_batches", finding.help[-1])


def test_a_value_logged_by_one_rank_at_the_end_of_an_epoch_is_no_uneven_work():
    step = [FIT, *inside(f"{LOOPS}/training_epoch_loop.py:advance"), call("broadcast")]
    logger = "lightning/pytorch/trainer/connectors/logger_connector/result.py:compute"
    logs = [FIT, *inside(f"{LOOPS}/fit_loop.py:on_advance_end", logger), call("barrier")]
    finding = cause_of(step, logs, step)
    assert finding.code == "collective-mismatch"
    assert "`self.log` the same names" in finding.help[0]


def test_ranks_a_call_apart_in_one_routine_are_told_of_an_earlier_lone_call():
    saving = [FIT, *inside("lightning/pytorch/callbacks/model_checkpoint.py:on_train_epoch_end")]
    finding = cause_of([*saving, call("barrier")], [*saving, call("all_reduce")])
    (advice,) = finding.help
    assert "`trainer.strategy.barrier()`" in advice


def test_the_outer_framework_words_the_fix():
    train = [FIT, *inside("transformers/trainer.py:train")]
    gathers = [*train, *inside("accelerate/accelerator.py:gather"), call("all_gather")]
    finding = cause_of([*train, *inside("accelerate/accelerator.py:backward", BACKWARD)], gathers)
    assert "ddp_find_unused_parameters" in finding.help[0]


def test_a_rank_that_a_broadcast_let_go_is_no_culprit():
    ranks = [
        rank(0, 3, FIT, call("broadcast", src=0), issued=20),
        rank(1, 3, FINISH, call("barrier"), issued=19),
        rank(2, 3, FIT, call("all_reduce"), issued=21),
    ]
    assert blames(ranks, SOURCE) == [("collective-mismatch", "1")]


def test_a_rank_that_a_framework_spawned_stands_at_its_parents_line():
    start = inside("torch/multiprocessing/spawn.py:_wrap", f"{LOOPS}/fit_loop.py:run")
    ranks = [rank(0, 2, *start, call("barrier")), rank(1, 2, *start, call("all_reduce"))]
    for child in ranks:
        child.parent = 7
    found = diagnose(capture([*ranks, process(7, [FIT], role="launcher")], SOURCE)).root_cause
    assert [culprit.location.line for culprit in found.culprits] == [FIT.line] * 2


@pytest.mark.parametrize("framework", FRAMEWORKS, ids=lambda framework: framework.name)
def test_an_installed_training_package_outranks_the_framework_that_it_calls(framework):
    for pattern in framework.files:
        file = pattern.file + "module.py" * pattern.file.endswith("/")
        frames = inside("recipes/finetune.py:main", f"{file}:run")
        assert user_frames(frames) == frames[:1]


def test_map_waits_for_its_workers_though_it_polls():
    pool = inside("multiprocess/popen_fork.py:_launch", "multiprocess/pool.py:worker")
    polls = [FIT, *inside("datasets/utils/py_utils.py:iflatmap_unordered")]
    ranks = [rank(0, 2, *polls, moving=True), rank(1, 2, FINISH, call("barrier"))]
    idle = process(8, [FIT, *pool, *inside("multiprocess/queues.py:get")], parent=100)
    stuck = process(9, [FIT, *pool, SAVE], parent=100, syscall="sleep", wakes_in=900)
    (finding,) = diagnose(capture([*ranks, idle, stuck], SOURCE)).findings
    assert [(c.pid, c.location.line) for c in finding.culprits] == [(9, SAVE.line)]


def test_a_progress_bar_is_not_the_work_that_a_rank_waits_for():
    ranks = [rank(0, 2, SAVE), rank(1, 2, FINISH, call("barrier"))]
    bar = inside("lightning/pytorch/callbacks/progress/rich_progress.py:run")
    ranks[0].threads.append(thread(55, bar, busy=True, moving=True))
    ranks[0].threads[0].native = ranks[1].threads[0].native = thread(0, [], native=["x"]).native
    assert blames(ranks, SOURCE) == [("rank-absent", "0")]


def test_a_rank_that_runs_one_compiler_after_another_is_slow():
    builds = Frame("/usr/lib/python3.11/subprocess.py", 1, "communicate", {"pid": "900"})
    ranks = [rank(0, 2, SAVE, builds, syscall="read"), rank(1, 2, FINISH, call("barrier"))]
    assert blames(ranks, SOURCE) == [("rank-absent", "0")]
    ranks[0].threads[0].samples[-1].switches += 1
    assert blames(ranks, SOURCE) == [("slow-rank", "0")]
    compiler = process(900, [], parent=100)
    compiler.state = "zombie"
    assert blames([*ranks, compiler], SOURCE) == [("slow-rank", "0")]
    compiler.threads = []  # it ended long ago, and something else keeps its output open
    assert blames([*ranks, compiler], SOURCE) == [("rank-absent", "0")]


def test_idle_vllm_workers_are_healthy_and_one_that_missed_a_step_is_not():
    loop = "vllm/v1/executor/multiproc_executor.py:worker_busy_loop"
    idle = inside(loop, f"{VLLM_QUEUE}:dequeue", f"{VLLM_QUEUE}:acquire_read")
    assert "waiting for requests" in diagnose(capture([rank(0, 1, *idle, busy=True)])).summary
    stepping = rank(1, 2, *inside(loop), call("all_reduce"))
    assert blames([rank(0, 2, *idle, busy=True), stepping]) == [("rank-absent", "0")]


def test_a_vllm_client_waits_for_its_engine():
    client = process(7, [FIT, *inside("vllm/v1/engine/core_client.py:get_output")], role="main")
    engine = process(8, inside("vllm/v1/engine/core.py:run_busy_loop"), parent=7)
    engine.state = "stopped"
    found = diagnose(capture([client, engine])).root_cause
    assert (found.code, found.culprits[0].pid) == ("process-stopped", 8)


def test_a_megatron_stage_on_a_handle_is_not_blamed_for_want_of_native_stacks():
    waits = inside("megatron/core/pipeline_parallel/p2p_communication.py:_communicate")
    ranks = [rank(0, 2, FIT, *waits), rank(1, 2, FINISH, call("barrier"))]
    assert diagnose(capture(ranks, SOURCE)).status == "inconclusive"


def test_a_folder_that_is_named_after_a_framework_is_not_that_framework():
    folder = "/envs/deepspeed/lib/python3.11"
    files = [f"{folder}/threading.py", f"{folder}/site-packages/accelerate/state.py", "/vllm/a.py"]
    assert [known.name for known in in_use(Frame(f, 1, "run") for f in files)] == ["Accelerate"]


@pytest.mark.parametrize("name", ["ck" + "a2" * 25, "***"])
def test_code_that_torch_compile_generated_is_not_the_users(name):
    assert user_frames([FIT, Frame(f"/cache/ka/{name}.py", 33, "call")]) == [FIT]


def test_the_frame_that_python_adds_under_a_constructor_is_not_the_users():
    assert user_frames([FIT, Frame("__init__", 1, "__init__")]) == [FIT]


def test_a_rank_that_woke_inside_an_uncounted_collective_is_not_absent():
    ranks = [rank(r, 2, FINISH, call("barrier"), native=["c10d::Work::wait"]) for r in range(2)]
    ranks[1].threads[0].samples[-1].switches += 1
    assert blames(ranks, SOURCE) == []


def test_a_restart_is_mentioned():
    source = "def main():\n    for step in steps:\n        train()\n\n    finish()\n"
    ranks = [rank(0, 2, at(3), call("all_reduce")), rank(1, 2, FINISH, call("barrier"))]
    ranks[0].environment = ranks[1].environment = {"TORCHELASTIC_RESTART_COUNT": "2"}
    finding = diagnose(capture(ranks, source)).root_cause
    assert "torchrun has restarted this job 2 times" in finding.evidence


@pytest.mark.parametrize(("cpu_ms", "last_stack"), [(380, 0), (1, None)])
def test_a_slow_shutdown_on_a_crowded_machine_is_no_hang(cpu_ms, last_stack):
    exiting = rank(0, 1, *inside("torch/library.py:_del_library"))
    exiting.command, main = ["python"], exiting.threads[0]
    main.syscall = None
    main.samples = [Sample(0, "S", 1, 1, stack=0), Sample(5, "R", 1000, 21, stack=0)]
    assert blames([exiting]) == [("exit-blocked", "0")]
    main.samples[1].cpu_ns, main.samples[1].stack = cpu_ms * 10**6, last_stack
    assert blames([exiting]) == []


def test_a_torn_stack_does_not_make_work_of_a_loop_that_polls():
    ranks = [rank(0, 2, SAVE), rank(1, 2, FINISH, call("barrier"))]
    start = Frame("/usr/lib/python3.11/threading.py", 1, "Thread._bootstrap")
    bar = inside("lightning/pytorch/callbacks/progress/rich_progress.py:run")
    ranks[0].threads.append(drawing := thread(55, [start, *bar], busy=True, moving=True))
    drawing.stacks.insert(0, [Frame("/usr/lib/python3.11/selectors.py", 1, "register")])
    for index, sample in enumerate(drawing.samples):
        sample.stack = int(index != 1)
    ranks[0].threads[0].native = ranks[1].threads[0].native = thread(0, [], native=["x"]).native
    assert blames(ranks, SOURCE) == [("rank-absent", "0")]
