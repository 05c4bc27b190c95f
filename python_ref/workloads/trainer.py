"""The one training loop, over torch's AMP or the reference."""

import itertools
import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as distributed
from torch.utils.data import DataLoader

from python_ref.checkpoint import Checkpoint, Progress, load_weights
from python_ref.workloads import gan, mlp, optimizers, transformer
from python_ref.workloads.settings import Settings
from python_ref.workloads.workload import Workload

_BUILDERS = {
    "mlp": mlp.build,
    "transformer": transformer.build,
    "gan": gan.build,
    "optimizers": optimizers.build,
}
DTYPES = {"fp32": None, "bf16": torch.bfloat16, "fp16": torch.float16}


@dataclass(frozen=True)
class Result:
    """For each phase: its loss, and whether it was skipped."""

    losses: list[float]
    skipped: list[bool]


def shuffled_rows(
    size: int, batch_size: int, seed: int, positions: Iterator[int]
) -> Iterator[list[int]]:
    """The rows of the batches at these positions. Each epoch has a generator of its own."""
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
        self._stepped = False
        for phase in workload.phases:
            phase.optimizer.register_step_pre_hook(self._note_step)

    def _build(self) -> Workload:
        return _BUILDERS[self.settings.workload](self.settings)

    def _draw_batches(self) -> Iterator[list[torch.Tensor]]:
        data, batch_size = self.workload.data, self.workload.batch_size
        positions = itertools.count(self.position + self.rank, self.ranks)
        rows = shuffled_rows(len(data), batch_size, self.settings.seed, positions)
        # Without a generator of its own, the loader would draw a seed from dropout's.
        return iter(DataLoader(data, batch_sampler=rows, generator=torch.Generator()))

    def step(self) -> Result:
        settings, scaler, result = self.settings, self.scaler, Result([], [])
        dtype = DTYPES[settings.precision]
        batches = [
            [tensor.to(self._device) for tensor in next(self._batches)]
            for _ in range(settings.accumulate)
        ]
        for phase in self.workload.phases:
            optimizer, total = phase.optimizer, 0.0
            optimizer.zero_grad()
            for batch in batches:
                with self._amp.autocast(self._device.type, dtype, enabled=dtype is not None):
                    loss = phase.loss(*batch)
                loss = loss if len(batches) == 1 else loss / len(batches)
                scaler.scale(loss).backward()
                total += loss.item()
            parameters = [p for group in optimizer.param_groups for p in group["params"]]
            if self.ranks > 1:
                self.average(parameters)
            if settings.clip is not None:
                scaler.unscale_(optimizer)
                torch.nn.utils.clip_grad_norm_(parameters, settings.clip, foreach=False)
            self._stepped = False
            scaler.step(optimizer)
            result.losses.append(total)
            result.skipped.append(not self._stepped)
        self.steps_done += 1
        self.position += settings.accumulate * self.ranks
        scaler.update()
        for scheduler in self.workload.schedulers:
            scheduler.step()
        return result

    def average(self, parameters: list[torch.Tensor]) -> None:
        """Before the scaler looks, so that an overflow on one rank is one on all."""
        for gradient in (p.grad for p in parameters if p.grad is not None):
            distributed.all_reduce(gradient)
            gradient.div_(self.ranks)

    def save(self, file: str) -> None:
        """Every rank calls it."""
        self._checkpoint.save(file, Progress(self.steps_done, self.position, self.settings.labels))

    def _note_step(self, optimizer: torch.optim.Optimizer, *arguments: object) -> None:
        """torch's scaler does not say. A fused optimizer is called either way, with a flag."""
        self._stepped = not getattr(optimizer, "found_inf", False)
