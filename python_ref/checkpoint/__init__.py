"""Saves and loads a training run, as one safetensors file that Java reads and writes too.

A save is atomic. A load checks everything first, and changes nothing if it fails.
"""

import warnings
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
from torch.optim import Optimizer

from python_ref.checkpoint import _file, _layout, _ranks
from python_ref.checkpoint._file import CheckpointError
from python_ref.checkpoint._restoration import Restoration as _Restoration

__all__ = ["Checkpoint", "CheckpointError", "Progress", "load_weights", "save_weights"]


@dataclass(frozen=True)
class Progress:
    step: int = 0  # iterations done
    position: int = 0  # batches taken, by all ranks together
    labels: Mapping[str, str] = field(default_factory=dict)  # what kind of run it is


class Checkpoint:
    """Of these parts, and of torch's default random generator. The scaler may be torch's.

    With `all_ranks`, every rank of the default process group calls `save`, and each gets its own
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

    def save(self, file: str | Path, progress: Progress) -> None:
        """Call it after `scaler.update()`."""
        content = _content_of(self._model, Path(file), "model.")
        for optimizer in self._optimizers:
            content.add_optimizer(optimizer.state_dict(), type(optimizer))
            if not self._schedulers and "initial_lr" in optimizer.param_groups[0]:
                warnings.warn(
                    f"{file} is saved without the optimizer's scheduler, so a resumed run will "
                    "differ. Give Checkpoint its schedulers.",
                    stacklevel=2,
                )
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
        if self._all_ranks:
            content.tensors |= _ranks.of_the_others(self._model, random)
        if not self._rank:
            content.write(Path(file), _layout.metadata(progress.labels))

    def load(self, file: str | Path, labels: Mapping[str, str] = {}) -> Progress:
        """Restores all parts. Of `labels`, those that the file has too must be equal."""
        with _file.opened(Path(file)) as stored:
            restoration = _Restoration(stored, self._rank)
            progress = Progress(*restoration.of_progress(labels))
            restoration.of_weights(self._model)
            restoration.of_optimizers(self._optimizers)
            restoration.of_schedulers(self._schedulers)
            restoration.of_scaler(self._scaler)
            restoration.of_generators(self._generators())
            restoration.carry_out()
        return progress

    @property
    def _rank(self) -> int:
        return _ranks.rank() if self._all_ranks else 0

    def _generators(self) -> dict[str, torch.Generator]:
        generators = {"random.cpu": torch.default_generator}
        first = next(self._model.parameters(), None)
        if first is not None and first.is_cuda:
            generators["random.cuda"] = torch.cuda.default_generators[first.device.index]
        return generators


def save_weights(file: str | Path, model: torch.nn.Module) -> None:
    """Writes only the model's state dict, under its own names."""
    _content_of(model, Path(file), "").write(Path(file), {"format": "pt"})


def load_weights(file: str | Path, model: torch.nn.Module) -> None:
    """Loads only the model: from a checkpoint, any safetensors file, or an index of shards."""
    with _file.opened(Path(file)) as stored:
        restoration = _Restoration(stored)
        restoration.of_weights(model)
        restoration.carry_out()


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
    # A mask may hold -inf on purpose.
    buffers = ((n, b) for n, b in model.named_buffers() if prefix + n in content.tensors)
    if spoiled := [
        n
        for n, b in buffers
        if b.is_floating_point() and not (b.to_dense().float() < torch.inf).all()
    ]:
        warnings.warn(
            f"{file} is saved with inf or NaN in {', '.join(spoiled[:12])}. A skipped step does "
            "not undo what an overflow did to a buffer, so keep an earlier checkpoint.",
            stacklevel=3,
        )
    return content
