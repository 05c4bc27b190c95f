"""The one training loop, over torch's AMP or the reference."""

import itertools
import math
from collections.abc import Iterator
from contextlib import nullcontext
from typing import Any

import torch
import torch.distributed as distributed
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader

from python_ref.checkpoint import Checkpoint, Progress, load_weights
from python_ref.workloads import gan, mlp, optimizers, transformer
from python_ref.workloads.settings import Settings
from python_ref.workloads.workload import Phase, Workload

_BUILDERS = {
    "mlp": mlp.build,
    "transformer": transformer.build,
    "gan": gan.build,
    "optimizers": optimizers.build,
}
DTYPES = {"fp32": None, "bf16": torch.bfloat16, "fp16": torch.float16}


class _Loss(torch.nn.Module):
    """This is a phase as a module, since DDP must see the forward pass that leads to the loss."""

    def __init__(self, phase: Phase) -> None:
        super().__init__()
        self.module, self._loss = phase.module, phase.loss

    def forward(self, *batch: torch.Tensor) -> torch.Tensor:
        return self._loss(*batch)


def shuffled_rows(
    size: int, batch_size: int, seed: int, positions: Iterator[int]
) -> Iterator[list[int]]:
    """Yields the rows of the batches at these positions. Each epoch has a new generator."""
    per_epoch = math.ceil(size / batch_size)
    for epoch, in_epoch in itertools.groupby(positions, lambda position: position // per_epoch):
        generator = torch.Generator().manual_seed(seed * 1_000_003 + epoch)
        batches = torch.randperm(size, generator=generator).split(batch_size)
        yield from (batches[position % per_epoch].tolist() for position in in_epoch)


class Trainer:
    def __init__(self, settings: Settings, amp: Any) -> None:
        """`amp` is a module with `GradScaler` and `autocast`. Ranks join their group first."""
        self.settings, self._amp = settings, amp
        torch.set_num_threads(settings.threads)
        torch.manual_seed(settings.seed)
        self.workload = workload = self._build()
        self._device = torch.device(settings.device)
        self.scaler = amp.GradScaler(
            self._device.type,
            settings.init_scale,
            settings.growth_factor,
            settings.backoff_factor,
            settings.growth_interval,
            enabled=settings.precision == "fp16",
        )
        self._checkpoint = Checkpoint(
            workload.model,
            [phase.optimizer for phase in workload.phases],
            self.scaler,
            workload.schedulers,
            all_ranks=True,
        )
        if settings.weights:
            load_weights(settings.weights, workload.model)
        start = Progress()
        if settings.resume:  # a file from Java or of version 1 lacks the schedulers' state
            start = self._checkpoint.load(settings.resume, settings.labels, replay_schedulers=True)
        self.steps_done, self.position = start.step, start.position
        is_ranked = distributed.is_initialized()
        self.rank, self.ranks = (
            (distributed.get_rank(), distributed.get_world_size()) if is_ranked else (0, 1)
        )
        self._batches = self._draw_batches()
        self._replicas: dict[str, DistributedDataParallel] = {}

    def _build(self) -> Workload:
        return _BUILDERS[self.settings.workload](self.settings)

    def _draw_batches(self) -> Iterator[list[torch.Tensor]]:
        data, batch_size = self.workload.data, self.workload.batch_size
        positions = itertools.count(self.position + self.rank, self.ranks)
        rows = shuffled_rows(len(data), batch_size, self.settings.seed, positions)
        # Without a generator of its own, the loader would draw a seed from dropout's.
        return iter(DataLoader(data, batch_sampler=rows, generator=torch.Generator()))

    def step(self) -> list[float]:
        """Takes a step, and returns the loss of each phase."""
        settings, scaler, losses = self.settings, self.scaler, []
        batches = [
            [tensor.to(self._device) for tensor in next(self._batches)]
            for _ in range(settings.accumulate)
        ]
        for phase in self.workload.phases:
            optimizer = phase.optimizer
            optimizer.zero_grad()
            losses.append(self.accumulate(phase, batches))
            if settings.clip is not None:
                scaler.unscale_(optimizer)
                parameters = [p for group in optimizer.param_groups for p in group["params"]]
                torch.nn.utils.clip_grad_norm_(parameters, settings.clip)
            scaler.step(optimizer)
        self.steps_done += 1
        self.position += settings.accumulate * self.ranks
        scaler.update()
        for scheduler in self.workload.schedulers:
            scheduler.step()
        return losses

    def accumulate(self, phase: Phase, batches: list[list[torch.Tensor]]) -> float:
        """Returns this rank's loss. The last backward pass averages the ranks' gradients."""
        dtype, total = DTYPES[self.settings.precision], 0.0
        replica = self._replica_of(phase) if self.ranks > 1 else None
        for batch in batches:
            with replica.no_sync() if replica and batch is not batches[-1] else nullcontext():
                with self._amp.autocast(self._device.type, dtype, enabled=dtype is not None):
                    loss = (replica or phase.loss)(*batch)
                loss = loss if len(batches) == 1 else loss / len(batches)
                self.scaler.scale(loss).backward()
            total += loss.item()
        return total

    def _replica_of(self, phase: Phase) -> DistributedDataParallel:
        """It is made at its first use, since that is when a Java rank exchanges the weights."""
        if phase.name not in self._replicas:
            replica = DistributedDataParallel(_Loss(phase), find_unused_parameters=True)
            self._replicas[phase.name] = replica
        return self._replicas[phase.name]

    def save(self, file: str) -> None:
        """Writes a checkpoint. Every rank must call it."""
        self._checkpoint.save(file, Progress(self.steps_done, self.position, self.settings.labels))
