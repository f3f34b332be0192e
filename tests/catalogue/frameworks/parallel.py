"""torch's own ways to split a model: FSDP, tensor and pipeline parallelism, and checkpoints."""

import textwrap

from catalogue.frameworks.case import framework

MESH = """
import torch, torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
mesh = init_device_mesh("cpu", (int(os.environ["WORLD_SIZE"]),))
rank, x = dist.get_rank(), torch.ones(4, 12)
model = nn.Sequential(nn.Linear(12, 12), nn.Linear(12, 12))
"""
SHARDED = """
from torch.distributed.fsdp import fully_shard
for module in (*model, model):
    fully_shard(module, mesh=mesh)
"""


def on_mesh(title, setup):
    return framework(title, MESH + textwrap.dedent(setup) + "ready()\n")


fsdp = on_mesh("FSDP", SHARDED)
first_fsdp = on_mesh(
    "FSDP",
    """
    from torch.distributed.fsdp import FullyShardedDataParallel as FSDP
    model = FSDP(model, device_id=torch.device("cpu"))
    """,
)
tensor = on_mesh(
    "tensor parallel",
    """
    from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel
    from torch.distributed.tensor.parallel import parallelize_module
    parallelize_module(model, mesh, {"0": ColwiseParallel(), "1": RowwiseParallel()})
    """,
)
pipeline = on_mesh(
    "pipeline parallel",
    """
    from torch.distributed.pipelining import PipelineStage, ScheduleGPipe
    stage = PipelineStage(model[rank], rank, 2, torch.device("cpu"), group=mesh.get_group())
    def new_schedule(microbatches):
        return ScheduleGPipe(stage, microbatches, loss_fn=nn.functional.mse_loss)
    inputs, targets = ([x], {}) if rank == 0 else ([], {"target": x})
    """,
)
checkpoint = on_mesh("checkpoint", SHARDED + "import torch.distributed.checkpoint as dcp\n")
two_dimensions = framework(
    "2D mesh",
    """
    import torch, torch.distributed as dist
    from torch import nn
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import fully_shard
    from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel
    from torch.distributed.tensor.parallel import parallelize_module
    mesh = init_device_mesh("cpu", (2, 2), mesh_dim_names=("dp", "tp"))
    rank, x = dist.get_rank(), torch.ones(4, 12)
    model = nn.Sequential(nn.Linear(12, 12), nn.Linear(12, 12))
    parallelize_module(model, mesh["tp"], {"0": ColwiseParallel(), "1": RowwiseParallel()})
    fully_shard(model, mesh=mesh["dp"])
    ready()
    """,
    ranks=4,
)

CASES = [
    # EleutherAI/bergson#380
    fsdp(
        "a full state dict on rank 0",
        "collective-mismatch",
        """
        from torch.distributed.checkpoint.state_dict import StateDictOptions, get_model_state_dict
        model(x).sum().backward()
        if rank == 0:
            whole = StateDictOptions(full_state_dict=True)
            torch.save(get_model_state_dict(model, options=whole), "model.pt")  # culprit
        dist.barrier()
        """,
        "get_model_state_dict",
        blames=(0,),
        ranks=3,
    ),
    # huggingface/transformers#10596
    first_fsdp(
        "state_dict of the wrapper on rank 0",
        "collective-mismatch",
        """
        model(x).sum().backward()
        if rank == 0:
            torch.save(model.state_dict(), "model.pt")  # culprit
        dist.barrier()  # culprit
        """,
        "rank0_only",
    ),
    fsdp(
        "a layer is skipped on one rank",
        "collective-mismatch",
        """
        def forward(x):
            x = model[0](x)
            if rank != 1:
                x = model[1](x)
            return x
        model.forward = forward
        model(x).sum().backward()  # culprit
        dist.barrier()
        """,
        "same sharded modules",
        blames=(1,),
        ranks=3,
    ),
    fsdp(
        "uneven shards",
        "uneven-work",
        """
        for batch in torch.ones(3 + rank, 4, 12):
            model(batch).sum().backward()  # culprit
        dist.barrier()  # culprit
        """,
        "FSDP",
    ),
    # areal-project/AReaL#187
    tensor(
        "printing a whole weight on rank 0",
        "collective-mismatch",
        """
        for step in range(3):
            loss = model(x).sum().item()  # culprit
            if rank == 0:
                print(model[0].weight.full_tensor().norm())  # culprit
        """,
        "full_tensor()",
    ),
    tensor(
        "ranks sample their own tokens, and one ends first",
        "uneven-work",
        """
        def generate(length):
            for position in range(length):
                token = model(x).argmax().item()  # culprit
        with torch.no_grad():
            generate(5 + 3 * rank)
        dist.barrier()  # culprit
        """,
        "same inputs",
    ),
    # pytorch/torchtitan#775
    pipeline(
        "stages disagree on the number of microbatches",
        "collective-cycle",
        """
        schedule = new_schedule(2 + 2 * rank)
        targets = {name: torch.ones(8, 12) for name in targets}
        schedule.step(*inputs, **targets)  # culprit
        """,
        "n_microbatches",
    ),
    pipeline(
        "the last stage alone reduces the loss",
        "collective-cycle",
        """
        schedule = new_schedule(2)
        for step in range(3):
            losses = []
            schedule.step(*inputs, **targets, losses=losses)  # culprit
            if stage.is_last:
                dist.all_reduce(sum(losses).detach())  # culprit
        """,
        "every stage",
    ),
    checkpoint(
        "saving on rank 0",
        "collective-mismatch",
        """
        if rank == 0:
            dcp.save(model.state_dict(), checkpoint_id="step-1")  # culprit
        dist.barrier()
        """,
        "dcp.save()",
        blames=(0,),
        ranks=3,
    ),
    checkpoint(
        "saving in the background on rank 0",
        "collective-mismatch",
        """
        if rank == 0:
            saving = dcp.async_save(model.state_dict(), checkpoint_id="step-1")
            saving.result()  # culprit
        dist.barrier()  # culprit
        """,
        "dcp.async_save()",
    ),
    checkpoint(
        "only one rank finds a checkpoint to load",
        "collective-mismatch",
        """
        dcp.save(model.state_dict(), checkpoint_id="disk-0")
        if os.path.exists(f"disk-{rank}"):
            dcp.load(model.state_dict(), checkpoint_id=f"disk-{rank}")  # culprit
        dist.barrier()  # culprit
        """,
        "dcp.load()",
    ),
    fsdp(
        "sampling from the model on rank 0",
        "collective-mismatch",
        """
        def sample():
            with torch.no_grad():
                return model(x).argmax()  # culprit
        model(x).sum().backward()
        if rank == 0:
            print(sample())
        dist.barrier()
        """,
        "also to evaluate",
        blames=(0,),
        ranks=3,
    ),
    two_dimensions(
        "printing a whole weight on rank 0",
        "collective-mismatch",
        """
        model(x).sum().backward()
        if rank == 0:
            print(model[0].weight.full_tensor().norm())  # culprit
        dist.barrier()
        """,
        "full_tensor()",
        blames=(0,),
    ),
    two_dimensions(
        "rank 0 averages the loss over its replicas",
        "collective-mismatch",
        """
        for step in range(3):
            loss = model(x).sum()
            loss.backward()
            if rank == 0:
                dist.all_reduce(torch.ones(1), group=mesh["dp"].get_group())  # culprit
        """,
        "if",
        blames=(0,),
    ),
    two_dimensions(
        "one replica has fewer batches",
        "uneven-work",
        """
        for batch in torch.ones(2 + mesh["dp"].get_local_rank(), 4, 12):
            model(batch).sum().backward()  # culprit
        dist.barrier()  # culprit
        """,
        "FSDP",
        blames=(0, 1, 2, 3),
    ),
    two_dimensions(
        "one rank waits for its data",
        "network-wait",
        """
        import socket
        server = socket.create_server(("127.0.0.1", 0))
        for step in range(3):
            if (step, rank) == (1, 3):
                socket.create_connection(server.getsockname()).recv(1)  # culprit
            model(x).sum().backward()
        """,
        "timeout",
        blames=(3,),
    ),
    # deepspeedai/DeepSpeed#5593
    pipeline(
        "the first stage runs out of data",
        "uneven-work",
        """
        schedule = new_schedule(2)
        for step in range(2 if stage.is_first else 3):
            schedule.step(*inputs, **targets)  # culprit
        dist.barrier()  # culprit
        """,
        "every stage",
    ),
    # KempnerInstitute/KempnerForge#104
    checkpoint(
        "a background save and a barrier share a group",
        "collective-mismatch",
        """
        class Planner(dcp.DefaultSavePlanner):
            def create_local_plan(self):
                time.sleep(rank)  # on rank 1 the barrier comes first
                return super().create_local_plan()
        saving = dcp.async_save(model.state_dict(), checkpoint_id="step-1", planner=Planner())
        time.sleep(1 - rank)
        dist.barrier()  # culprit
        """,
        "process_group",
    ),
]
