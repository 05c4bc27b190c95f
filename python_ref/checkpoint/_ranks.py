"""Each rank of a data-parallel run has a random state and buffers for itself."""

import os
from collections.abc import Callable, Mapping

import torch
import torch.distributed as distributed


def place() -> tuple[int, int]:
    """Gives this process's rank, and how many there are. It may not have joined them yet."""
    if is_joined():
        return distributed.get_rank(), distributed.get_world_size()
    rank, size = os.environ.get("RANK", ""), os.environ.get("WORLD_SIZE", "")
    return (int(rank), int(size)) if rank.isdecimal() and size.isdecimal() else (0, 1)


def is_joined() -> bool:
    return distributed.is_available() and distributed.is_initialized()


def of_the_others(
    model: torch.nn.Module, random: Mapping[str, torch.Tensor]
) -> dict[str, torch.Tensor]:
    """Gathers them by the same exchanges as Java, so that both languages can save together."""
    saved, gathered = model.state_dict(), {}
    buffers = model.named_buffers(remove_duplicate=False)
    mine = {f"model.{name}": buffer for name, buffer in buffers if name in saved} | dict(random)
    for name in sorted(mine):
        tensor = mine[name].detach()
        rows = torch.zeros(distributed.get_world_size(), tensor.nbytes, dtype=torch.uint8)
        rows[distributed.get_rank()] = tensor.flatten().contiguous().view(torch.uint8)
        rows = rows.to(_device_of_the_group())
        distributed.all_reduce(rows)
        for other in range(1, len(rows)):
            gathered[f"rank.{other}.{name}"] = rows[other].view(tensor.dtype).view(tensor.shape)
    return gathered


def succeeds_on_rank_zero(action: Callable[[], None]) -> bool:
    """The others wait for the outcome, by the same exchange as Java's. Rank 0 raises its error."""
    failures = torch.ones(1, dtype=torch.int64, device=_device_of_the_group())
    try:
        if distributed.get_rank() == 0:
            action()
        failures.zero_()
    finally:
        distributed.all_reduce(failures)
    return not failures.item()


def _device_of_the_group() -> str:
    """The backend's name does not tell: a group that has only NCCL may be called "undefined"."""
    devices = [pair.partition(":")[0] for pair in distributed.get_backend_config().split(",")]
    return "cpu" if "cpu" in devices else devices[0]
