"""One rank averages its loss for a log line, in a collective that the others never make."""

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel


def log_loss(loss: torch.Tensor) -> None:
    losses = [torch.zeros(()) for _ in range(dist.get_world_size())]
    dist.all_gather(losses, loss)
    print(f"mean loss {torch.stack(losses).mean():.3f}")


def main(rank: int) -> None:
    model = DistributedDataParallel(torch.nn.Linear(8, 1))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    print(f"rank {rank} is ready", flush=True)
    for step in range(100):
        optimizer.zero_grad()
        loss = model(torch.randn(4, 8)).square().mean()
        loss.backward()
        optimizer.step()
        if step == 50 and rank == 0:
            log_loss(loss.detach())


if __name__ == "__main__":
    dist.init_process_group("gloo")
    main(dist.get_rank())
