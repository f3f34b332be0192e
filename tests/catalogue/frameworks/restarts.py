"""Hangs of a job that torchrun has restarted after a rank failed."""

from catalogue.frameworks.case import framework, restarting

restarted = framework(
    "torchrun restart",
    """
    import torch, torch.distributed as dist
    attempt = os.environ["TORCHELASTIC_RESTART_COUNT"]
    store, rank, size = next(dist.rendezvous("env://"))
    # The launcher's store outlives an attempt, and gloo would read the last one's addresses.
    store = dist.PrefixStore(attempt, store)
    dist.init_process_group("gloo", store=store, rank=rank, world_size=size)
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(4, 1))
    def fail_once():
        dist.barrier()
        if attempt == "0" and rank == 1:
            os._exit(1)
        dist.barrier()
        ready()
    """,
    restarting,
)

CASES = [
    restarted(
        "only rank 0 resumes from its checkpoint",
        "uneven-work",
        """
        first = torch.load(f"step-{rank}") if os.path.exists(f"step-{rank}") else 0
        if rank == 0:
            torch.save(3, "step-0")
        fail_once()
        for step in range(first, 6):
            model(torch.ones(4)).sum().backward()  # culprit
        dist.barrier()  # culprit
        """,
        "restart",
    ),
    # pytorch/pytorch#189245
    restarted(
        "the failed attempt left a build lock",
        "file-lock",
        """
        from torch.utils.file_baton import FileBaton
        baton = FileBaton("lock")
        if rank == 1 and attempt == "0":
            baton.try_acquire()
        fail_once()
        if rank == 1 and not baton.try_acquire():
            baton.wait()  # culprit
        dist.barrier()
        """,
        "restart",
        blames=(1,),
    ),
    restarted(
        "only the rank that found a checkpoint broadcasts it",
        "collective-mismatch",
        """
        if rank == 0 and attempt == "0":
            torch.save(3, "step-0")
        fail_once()
        if os.path.exists(f"step-{rank}"):
            dist.broadcast_object_list([torch.load(f"step-{rank}")])  # culprit
        model(torch.ones(4)).sum().backward()  # culprit
        """,
        "restart",
    ),
]
