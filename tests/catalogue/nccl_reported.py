"""NCCL hangs rewritten from public reports. Each comment names the report."""

from catalogue.nccl import MISMATCH, nccl

CASES = [
    nccl(  # NVIDIA/nccl#1394
        "reported: rows that differ on the first rank",
        MISMATCH,
        (0,),
        """
        table = ones(10 if rank == 0 else 20, 4); ready()
        dist.all_reduce(table)  # culprit
        print(table.cpu()); dist.barrier()
        """,
    ),
    nccl(  # NVIDIA/nccl#147
        "reported: one rank converts its model after wrapping it",
        MISMATCH,
        (0,),
        """
        weights = ones(2550) if rank else ones(53, dtype=torch.int64); ready()
        def sync(tensor):
            dist.broadcast(tensor, 0)  # culprit
        sync(weights); sync(x); wait(); dist.barrier()
        """,
    ),
    nccl(  # NVIDIA/Model-Optimizer#1621
        "reported: a clipping routine returns early where there are no gradients",
        MISMATCH,
        (2,),
        """
        def clip(gradients):
            if not gradients:
                return
            dist.all_reduce(ones(1))
        ready()
        for step in range(50):
            dist.all_reduce(ones(64))
            clip([] if (rank, step) == (2, 7) else [x])
            x[0].item()
        """,
    ),
    nccl(  # pytorch/pytorch#54059
        "reported: rank 0 validates the wrapped model while the others are in a barrier",
        MISMATCH,
        (0,),
        """
        net = torch.nn.Linear(4, 1); net.register_buffer("mean", torch.ones(10**7))
        model = DDP(net.cuda(), device_ids=[rank % gpus])
        for step in range(3):
            model(x).sum().backward()
        ready()
        if rank == 0:
            with torch.no_grad():
                score = model(x).sum()  # culprit
            score.item()
        dist.barrier()
        """,
    ),
    nccl(  # pytorch/torchtitan#1617
        "reported: validation shards of unequal length",
        "uneven-work",
        (1,),
        """
        ready()
        for batch in range(9 if rank == 1 else 8):
            dist.all_gather_into_tensor(ones(12), x); x[0].item()
        dist.all_reduce(ones(64)); wait(); dist.barrier()
        """,
    ),
    nccl(  # microsoft/Tutel#182
        "reported: one rank generates a longer sentence through its experts",
        "uneven-work",
        (2,),
        """
        def experts():
            dist.all_to_all_single(ones(6), ones(6))
        ready()
        length = 0
        while length < (6 if rank == 2 else 5):
            experts(); x[0].item(); length += 1
        dist.barrier()
        """,
    ),
    nccl(  # NVIDIA/nccl#479
        "reported: every stage of a ring receives first",
        "collective-cycle",
        (0, 1, 2),
        """
        shift = [dist.P2POp(dist.isend, x, (rank + 1) % size)]
        shift += [dist.P2POp(dist.irecv, ones(4), (rank - 1) % size)]
        [work.wait() for work in dist.batch_isend_irecv(shift)]; wait(); ready()
        dist.recv(x, (rank - 1) % size)  # culprit
        dist.send(x, (rank + 1) % size); wait()
        """,
    ),
    nccl(  # Lightning-AI/pytorch-lightning#17600
        "reported: a logging hook gathers sharded weights on rank 0",
        MISMATCH,
        (0,),
        """
        from torch.distributed.device_mesh import init_device_mesh
        from torch.distributed.tensor import DTensor, Shard
        weight = DTensor.from_local(x, init_device_mesh("cuda", (size,)), [Shard(0)]); ready()
        for step in range(100):
            dist.all_reduce(ones(32))
            if rank == 0 and step == 5:
                print(weight.full_tensor().cpu())  # culprit
            x[0].item()
        """,
    ),
    nccl(  # vllm-project/vllm#43547
        "reported: a replica with no tokens skips a step's coordination",
        MISMATCH,
        (1,),
        """
        def step(tokens):
            if tokens:
                dist.all_reduce(ones(size, dtype=torch.int32))
            dist.reduce_scatter_tensor(ones(8), ones(8 * size)); wait()
        ready()
        for turn in range(100):
            step(0 if (rank, turn) == (1, 20) else 16)
        """,
    ),
    nccl(  # pytorch/pytorch#74701
        "reported: a batch of transfers is a group's first call, and one member stays out",
        "rank-absent",
        (2,),
        """
        group = dist.new_group(); ready()
        if rank == 2:
            queue.Queue().get()  # culprit
        way = dist.irecv if rank else dist.isend
        [work.wait() for work in dist.batch_isend_irecv([dist.P2POp(way, x, 1 - rank, group)])]
        wait(); dist.barrier()
        """,
    ),
]
