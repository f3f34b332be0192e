"""One program for each way in which ranks part, and for each framework that hides it."""

from harness import PYTHON, torchrun

from catalogue.diverged.case import diverged


def gloo(name, blames, reasons, program, **options):
    prelude = "import torch, torch.distributed as dist\n"
    prelude += "dist.init_process_group('gloo'); rank = dist.get_rank()\n"
    return diverged(name, blames, reasons, program, prelude=prelude, **options)


def jax_processes(ranks):
    starts = (f"PROCESS={rank} {PYTHON} train.py &" for rank in range(ranks))
    return ["sh", "-c", f"export PROCESSES={ranks}; {' '.join(starts)} wait"]


JAX = """
    import jax, jax.numpy as jnp, numpy as np
    from jax.experimental import multihost_utils
    rank, address = int(os.environ["PROCESS"]), f"127.0.0.1:{os.environ['MASTER_PORT']}"
    jax.distributed.initialize(
        address, int(os.environ["PROCESSES"]), rank, cluster_detection_method="deactivate"
    )
"""
TRAINER = """
    import torch
    from transformers import GPT2Config, GPT2LMHeadModel, Trainer, TrainerCallback
    from transformers import TrainingArguments
    model = GPT2LMHeadModel(GPT2Config(vocab_size=32, n_embd=8, n_layer=1, n_head=1))
    rows = [{"input_ids": ids, "labels": ids} for ids in torch.randint(32, (96, 8))]
    settings = TrainingArguments(
        "run", use_cpu=True, report_to=[], per_device_train_batch_size=2, save_strategy="no",
        average_tokens_across_devices=False,  # or gloo aborts
    )
"""

EARLY_RETURN = gloo(
    "an early return shows as a cycle of two groups",
    (2,),
    ("self.evicting",),
    """
    class Pages:
        def __init__(self, spare):
            self.group, self.spare, self.evicting = dist.new_group(), spare, []
        def note(self, page):
            self.spare -= 1
            self.evicting += [page] * (self.spare >= 0)
        def settle(self):
            if len(self.evicting) == 0:  # guard
                return
            dist.all_reduce(torch.zeros(1), group=self.group)
            self.evicting.clear()
    class Server:
        def __init__(self):
            self.pages = Pages(spare=4 if rank == 2 else 40)
        def serve(self):
            for page in range(99):
                self.pages.note(page)
                self.pages.settle()
                dist.all_reduce(torch.zeros(8))
    server = Server(); ready(); server.serve()
    """,
)
STEPS_LATER = gloo(
    "a skipped call pairs up with the next for many steps",
    (1,),
    ("meter.dropped",),
    """
    class Meter:
        dropped = 0
    def train(meter, batches):
        for step, batch in enumerate(batches):
            dist.all_reduce(torch.ones(4))
            if not batch:  # guard
                meter.dropped += 1
                continue
            dist.all_reduce(torch.zeros(4))
        dist.barrier()
    meter = Meter(); meter.dropped = 0; ready()
    train(meter, [[] if (rank, step) == (1, 5) else [step] for step in range(40)])
    """,
)
TWO_RANKS = gloo(
    "one of two ranks leaves its habit",
    (1,),
    ("scaler.found_inf",),
    """
    import types
    scaler = types.SimpleNamespace(found_inf=False)
    ready()
    for step in range(99):
        dist.broadcast(torch.ones(2), 0)
        scaler.found_inf = (rank, step) == (1, 6)
        if not scaler.found_inf:
            dist.all_reduce(torch.ones(4))
        dist.barrier()
    """,
    ranks=2,
)
ON_A_MESH = gloo(
    "a rank of a mesh returns early",
    (3,),
    ("self.tokens",),
    """
    rows, _ = dist.new_subgroups_by_enumeration([[0, 1], [2, 3]])
    columns, _ = dist.new_subgroups_by_enumeration([[0, 2], [1, 3]])
    class Experts:
        def combine(self):
            if self.tokens.shape[0] == 0:
                return
            dist.all_reduce(torch.ones(4), group=rows)
    experts = Experts(); ready()
    for step in range(99):
        experts.tokens = torch.ones(0 if (rank, step) == (3, 7) else 1 + rank, 8)
        experts.combine()
        dist.all_reduce(torch.ones(2), group=columns)
        dist.barrier()
    """,
    ranks=4,
)
SHORT_LOADER = gloo(
    "a shard is shorter",
    (0,),
    ("loader.dataset",),
    """
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(4, 1))
    loader = torch.utils.data.DataLoader(torch.ones(12 if rank else 8, 4), batch_size=2)
    ready()
    for batch in loader:
        model(batch).sum().backward()
    dist.barrier()
    """,
)
UNUSED_PARAMETER = gloo(
    "a head gets no gradient",
    (1,),
    ("has_boxes",),
    """
    class Net(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.body, self.boxes = torch.nn.Linear(4, 4), torch.nn.Linear(4, 4)
        def forward(self, x, has_boxes):
            return self.boxes(self.body(x)) if has_boxes else self.body(x)
    model = torch.nn.parallel.DistributedDataParallel(Net()); ready()
    for step in range(99):
        batch = {"x": torch.ones(2, 4), "has_boxes": (rank, step) != (1, 4)}
        model.zero_grad()
        model(**batch).sum().backward()
        dist.barrier()
    """,
)
SIGNALLED = gloo(
    "one rank saves in its signal handler",
    (1,),
    ("SIGUSR1",),
    """
    import signal
    signal.signal(signal.SIGUSR1, lambda *_: dist.barrier()); ready()
    for step in range(99):
        if (rank, step) == (1, 3):
            os.kill(os.getpid(), signal.SIGUSR1)
        dist.all_reduce(torch.ones(4))
    """,
)
MOST_RAISE = gloo(
    "two of three ranks raise, and clean up",
    (0, 1),
    ("KeyError",),
    """
    ready()
    try:
        for step in range(99):
            {}["labels"] if rank < 2 and step == 3 else None  # raises
            dist.all_reduce(torch.ones(4))
    finally:
        dist.barrier()
    """,
)
WITHIN_EXCEPT = gloo(
    "a rank that trains within an except is no culprit",
    (2,),
    ("is_empty",),
    """
    def train():
        for step in range(99):
            is_empty = (rank, step) == (2, 9)
            if not is_empty:
                dist.all_reduce(torch.ones(4))
            dist.barrier()
    ready()
    try:
        open("/dev/null" if rank else "no checkpoint")
    except OSError:
        train()
    train()
    """,
)
OWNER_ROTATES = gloo(
    "ranks take turns on two lines, and one waits for a queue",
    (1,),
    ("is blocked", "waiting", "queue"),
    """
    import queue
    ready()
    for step in range(99):
        if step % 3 == rank:
            dist.all_reduce(torch.ones(4))
        else:
            dist.all_reduce(torch.zeros(4))
        if (rank, step) == (1, 20):
            queue.Queue().get()
    """,
)

CASES = [
    EARLY_RETURN,
    STEPS_LATER,
    TWO_RANKS,
    ON_A_MESH,
    SHORT_LOADER,
    UNUSED_PARAMETER,
    SIGNALLED,
    MOST_RAISE,
    WITHIN_EXCEPT,
    OWNER_ROTATES,
    OWNER_ROTATES.twin(("range(99)", "range(10**9)"), ("queue.Queue().get()", "pass")),
    gloo(
        "a rank sleeps in an except before it tries again",
        (),
        (),
        """
        ready()
        while True:
            try:
                open("no such file" if rank == 1 else "/dev/null")
            except OSError:
                time.sleep(2.5)
            dist.all_reduce(torch.ones(4))
        """,
    ).twin(),
    diverged(
        "Trainer: a callback asks one process to log",
        (1,),
        ("should_log",),
        """
        class Spikes(TrainerCallback):
            def on_step_end(self, args, state, control, **_):
                state.global_step == 2 and ready()
                control.should_log = (args.process_index, state.global_step) == (1, 3)
        Trainer(model, settings, train_dataset=rows, callbacks=[Spikes()]).train()
        """,
        prelude=TRAINER,
        launcher=torchrun,
    ),
    diverged(
        "Trainer: a budget stops one process",
        (2,),
        ("should_training_stop",),
        """
        class Budget(TrainerCallback):
            def on_step_end(self, args, state, control, **_):
                state.global_step == 2 and ready()
                control.should_training_stop = (args.process_index, state.global_step) == (2, 3)
        Trainer(model, settings, train_dataset=rows, callbacks=[Budget()]).train()
        """,
        prelude=TRAINER,
        launcher=torchrun,
    ),
    diverged(
        "Lightning: one rank is told to stop",
        (1,),
        ("should_stop",),
        """
        import lightning, torch
        class Model(lightning.LightningModule):
            def __init__(self):
                super().__init__()
                self.layer = torch.nn.Linear(8, 1)
            def training_step(self, batch):
                self.global_step == 2 and ready()
                self.trainer.should_stop = (self.global_rank, self.global_step) == (1, 3)
                return self.layer(batch).sum()
            def configure_optimizers(self):
                return torch.optim.SGD(self.parameters(), lr=0.01)
        trainer = lightning.Trainer(
            accelerator="cpu", devices=3, strategy="ddp", max_epochs=2, logger=False
        )
        trainer.fit(Model(), torch.utils.data.DataLoader(torch.randn(96, 8), batch_size=2))
        """,
        launcher=torchrun,
    ),
    diverged(
        "JAX: one process finds its metric improved",
        (1,),
        ("tracker.improved",),
        """
        import types
        tracker = types.SimpleNamespace(improved=False)
        client = jax._src.distributed.global_state.client
        for step in range(99):
            multihost_utils.process_allgather(jnp.ones(2))
            step == 2 and ready()
            tracker.improved = (rank, step) == (1, 3)
            if tracker.improved:
                client.wait_at_barrier(f"save_best_{step}", 10**7)
        """,
        prelude=JAX,
        launcher=jax_processes,
    ),
    diverged(
        "JAX: Orbax is given different steps",
        (0, 1),
        ("step 6",),
        """
        import orbax.checkpoint as ocp
        from jax.sharding import Mesh, NamedSharding, PartitionSpec
        spread = NamedSharding(Mesh(np.array(jax.devices()), ("d",)), PartitionSpec("d"))
        state = {"w": jax.jit(lambda: jnp.ones((8, 8)), out_shardings=spread)()}
        manager = ocp.CheckpointManager(os.path.abspath("saved"))
        for step in (0, 5 + rank, 10):
            step == 10 and ready()
            manager.save(step, args=ocp.args.StandardSave(state))
        """,
        prelude=JAX,
        launcher=jax_processes,
        ranks=2,
    ),
]
