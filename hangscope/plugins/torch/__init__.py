"""torch.distributed on gloo, NCCL and MPI, its DataLoader, and torchrun."""
