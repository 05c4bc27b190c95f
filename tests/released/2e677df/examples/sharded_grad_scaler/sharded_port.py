"""torch's ShardedGradScaler, unchanged, on a process group of one rank."""

import os

import torch.distributed as dist
from torch.distributed.fsdp.sharded_grad_scaler import ShardedGradScaler as GradScaler

__all__ = ["GradScaler"]

os.environ["GLOO_SOCKET_IFNAME"] = "lo"  # Gloo listens even with no peers: keep it on loopback
dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
