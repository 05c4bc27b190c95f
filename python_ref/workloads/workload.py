"""What a workload consists of."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.data import TensorDataset

from python_ref.workloads.settings import Settings


@dataclass(frozen=True)
class Phase:
    """This is one loss, with the part of the model that it trains and that part's optimizer."""

    name: str
    module: nn.Module
    optimizer: torch.optim.Optimizer
    loss: Callable[..., Tensor]


@dataclass(frozen=True)
class Workload:
    model: nn.Module
    data: TensorDataset
    batch_size: int
    phases: list[Phase]
    schedulers: Sequence[Any] = ()  # each moves once in a step


def adam(
    model: nn.Module, lr: float, settings: Settings, betas: tuple[float, float] = (0.9, 0.999)
) -> torch.optim.Adam:
    # foreach=False is the default on the CPU, and what the Java side follows on any device.
    return torch.optim.Adam(model.parameters(), lr, betas, foreach=False, fused=settings.fused)


def clusters(*shape: int) -> TensorDataset:
    """Returns 1,000 samples of ten classes, each a noisy copy of its class's centre."""
    labels = torch.randint(10, (1000,))
    centres = torch.randn(10, *shape)[labels]
    return TensorDataset(torch.randn_like(centres).add(centres, alpha=0.25), labels)
