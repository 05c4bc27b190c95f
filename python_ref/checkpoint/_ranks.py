"""What each rank of a data-parallel run has for itself: its random state and its buffers."""

from collections.abc import Mapping

import torch
import torch.distributed as distributed


def rank() -> int:
    return distributed.get_rank() if distributed.is_initialized() else 0


def of_the_others(
    model: torch.nn.Module, random: Mapping[str, torch.Tensor]
) -> dict[str, torch.Tensor]:
    """By the same exchanges as Java's, so that ranks of both languages can save together."""
    saved, gathered = model.state_dict(), {}
    buffers = model.named_buffers(remove_duplicate=False)
    own = {f"model.{name}": buffer for name, buffer in buffers if name in saved} | dict(random)
    for name in sorted(own) if distributed.is_initialized() else ():
        tensor = own[name].detach()
        rows = torch.zeros(distributed.get_world_size(), tensor.nbytes, dtype=torch.uint8)
        rows[rank()] = tensor.flatten().contiguous().view(torch.uint8)
        rows = rows.cuda() if distributed.get_backend() == "nccl" else rows
        distributed.all_reduce(rows)
        for other in range(1, len(rows)):
            gathered[f"rank.{other}.{name}"] = rows[other].view(tensor.dtype).view(tensor.shape)
    return gathered
