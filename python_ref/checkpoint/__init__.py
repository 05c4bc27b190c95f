"""This saves and loads a training run, as one safetensors file that Java reads and writes too.

A save is atomic. It replaces only an earlier save of the same kind, and never a good one with one
that has turned to inf or NaN. A load is exact, or it fails and changes nothing.
"""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch.optim import Optimizer

from python_ref.checkpoint import (
    _file,
    _layout,
    _optimizers,
    _plan,
    _ranks,
    _restoration,
    _schedulers,
    _weights,
)
from python_ref.checkpoint._file import CheckpointError

__all__ = ["Checkpoint", "CheckpointError", "Progress", "load_weights", "save_weights"]


@dataclass(frozen=True)
class Progress:
    step: int = 0  # iterations done
    position: int = 0  # batches taken, by all ranks together
    labels: Mapping[str, str] = field(default_factory=dict)  # what kind of run it is


class Checkpoint:
    """It saves these parts, and torch's default random generator. The scaler may be torch's.

    With `all_ranks`, every rank of the default process group calls `save`, and each gets its
    random state and buffers back. Rank 0 writes the file.
    """

    def __init__(
        self,
        model: torch.nn.Module,
        optimizers: Iterable[Optimizer],
        scaler: Any = None,
        schedulers: Iterable[Any] = (),
        *,
        all_ranks: bool = False,
    ) -> None:
        self._model, self._scaler, self._all_ranks = model, scaler, all_ranks
        self._optimizers, self._schedulers = _listed(optimizers), _listed(schedulers)
        self._require_all_schedulers()

    def save(self, file: str | Path, progress: Progress) -> None:
        """Call it after `scaler.update()`."""
        self._require_all_schedulers()
        if _optimizers.has_one_left_out(self._optimizers):
            raise CheckpointError(
                "An optimizer wraps another, whose state it does not save, so a resumed run would "
                "differ. Write Checkpoint(model, [inner, wrapper])."
            )
        content = _content_of(self._model, Path(file), "model.")
        self._add_optimizers(content)
        content.run.schedulers = [
            _schedulers.described(scheduler, self._optimizers) for scheduler in self._schedulers
        ]
        for scheduler in self._schedulers:
            content.add_scheduler(scheduler.state_dict())
        counts = {"progress.step": progress.step, "progress.position": progress.position}
        if self._scaler is not None and self._scaler.is_enabled():
            content.add_scaler(self._scaler.state_dict())
            if hasattr(self._scaler, "skips"):
                counts["skips.total"], counts["skips.consecutive"] = self._scaler.skips()
        content.tensors |= {key: _layout.number(count, int) for key, count in counts.items()}
        random = {key: generator.get_state() for key, generator in self._generators().items()}
        content.tensors |= random
        rank, content.run.ranks = _ranks.place()
        if is_for_all := self._all_ranks and _ranks.is_joined():
            content.tensors |= _ranks.of_the_others(self._model, random)
        elif content.run.ranks > 1:
            content.run.only_rank = rank
        write = partial(content.write_checkpoint, Path(file), progress.labels)
        if not is_for_all:
            write()
        elif not _ranks.succeeds_on_rank_zero(write):
            raise CheckpointError(f"{file} was not written. The error of rank 0 says why.")

    def load(
        self,
        file: str | Path,
        labels: Mapping[str, str] = {},
        *,
        replay_schedulers: bool = False,
        any_ranks: bool = False,
    ) -> Progress:
        """Restores all parts. Of `labels`, those that the file has too must be equal.

        With `replay_schedulers`, schedulers whose state the file lacks are stepped once for each
        step of the run. With `any_ranks`, the file may be from other ranks than the present ones.
        """
        rank, size = _ranks.place()
        with _file.opened(Path(file)) as stored:
            self._require_all_schedulers()
            plan = _plan.LoadPlan(stored, rank)
            progress = Progress(*_restoration.plan_progress(plan, labels))
            if not any_ranks:
                _restoration.require_the_same_ranks(plan, rank, size)
            _restoration.plan_weights(plan, self._model, is_resumed=True)
            _optimizers.plan_optimizers(plan, self._optimizers, self._model)
            replay_to = progress.step if replay_schedulers else None
            _schedulers.plan_schedulers(plan, self._schedulers, self._optimizers, replay_to)
            _restoration.plan_scaler(plan, self._scaler)
            _restoration.plan_generators(plan, self._generators())
            plan.carry_out()
        return progress

    def _require_all_schedulers(self) -> None:
        if _schedulers.is_one_left_out(self._schedulers, self._optimizers):
            raise CheckpointError(
                "An optimizer has a scheduler that Checkpoint was not given, so a resumed run "
                "would differ. Write Checkpoint(model, optimizers, scaler, [scheduler])."
            )

    def _add_optimizers(self, content: _layout.Content) -> None:
        """A parameter outside the model, such as one of a loss, is saved with its optimizer."""
        known = _weights.names_of_parameters(self._model)
        for index, optimizer in enumerate(self._optimizers):
            groups = [group["params"] for group in optimizer.param_groups]
            names = [[known[p][0] if p in known else None for p in group] for group in groups]
            content.add_optimizer(optimizer.state_dict(), _optimizers.kind_of(optimizer), names)
            for position, parameter in enumerate(p for group in groups for p in group):
                if parameter not in known:
                    content.tensors[f"optimizer.{index}.parameter.{position}"] = parameter

    def _generators(self) -> dict[str, torch.Generator]:
        generators = {"random.cpu": torch.default_generator}
        first = next(self._model.parameters(), None)
        if first is not None and first.is_cuda:
            generators["random.cuda"] = torch.cuda.default_generators[first.device.index]
        return generators


def save_weights(file: str | Path, model: torch.nn.Module) -> None:
    """Writes only the model's state dict, under its own names."""
    _content_of(model, Path(file), "").write_weights(Path(file))


def load_weights(file: str | Path, model: torch.nn.Module) -> None:
    """Loads only the model: from a checkpoint, any safetensors file, or an index of shards."""
    with _file.opened(Path(file)) as stored:
        _restoration.plan_weights(plan := _plan.LoadPlan(stored), model)
        plan.carry_out()


def _listed(parts: Any) -> list[Any]:
    return [parts] if hasattr(parts, "state_dict") else list(parts or ())


def _content_of(model: torch.nn.Module, file: Path, prefix: str) -> _layout.Content:
    content = _layout.Content()
    content.add_weights(model.state_dict(), prefix)
    for name, tensor in content.tensors.items():
        if torch.nn.parameter.is_lazy(tensor) or tensor.is_meta:
            raise CheckpointError(
                f"{file} was not written, since {name} has no values yet. Run the model first."
            )
    return content
