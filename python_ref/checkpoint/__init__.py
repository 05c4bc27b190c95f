"""Saves and loads a training run, as one safetensors file that Java reads and writes too.

A save is atomic. A load checks everything first, and changes nothing if it fails.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch

from python_ref.checkpoint import _file, _layout
from python_ref.checkpoint._file import CheckpointError
from python_ref.checkpoint._restoration import Restoration as _Restoration

__all__ = ["Checkpoint", "CheckpointError", "Progress", "load_weights", "save_weights"]


@dataclass(frozen=True)
class Progress:
    step: int = 0  # iterations done
    position: int = 0  # batches taken, by all ranks together
    labels: Mapping[str, str] = field(default_factory=dict)  # what kind of run it is


class Checkpoint:
    """Of these parts, and of torch's default random generator. The scaler may be torch's."""

    def __init__(
        self, model: torch.nn.Module, optimizers: Sequence[torch.optim.Optimizer], scaler: Any
    ) -> None:
        self._model, self._optimizers, self._scaler = model, optimizers, scaler

    def save(self, file: str | Path, progress: Progress) -> None:
        """Call it after `scaler.update()`."""
        tensors = {f"model.{name}": weight for name, weight in self._model.state_dict().items()}
        for index, optimizer in enumerate(self._optimizers):
            tensors.update(_layout.of_optimizer(index, optimizer.state_dict()))
        tensors.update(_layout.of_scaler(self._scaler.state_dict()))
        counts = {"progress.step": progress.step, "progress.position": progress.position}
        if self._scaler.is_enabled() and hasattr(self._scaler, "skips"):
            counts["skips.total"], counts["skips.consecutive"] = self._scaler.skips()
        tensors |= {key: _layout.number(count, int) for key, count in counts.items()}
        tensors |= {key: generator.get_state() for key, generator in self._generators().items()}
        _file.write(Path(file), tensors, _layout.metadata(progress.labels))

    def load(self, file: str | Path, labels: Mapping[str, str] = {}) -> Progress:
        """Restores all parts. Of `labels`, those that the file has too must be equal."""
        with _file.opened(Path(file)) as handle:
            restoration = _Restoration(Path(file), handle)
            progress = Progress(*restoration.of_progress(labels))
            restoration.of_weights(self._model)
            restoration.of_optimizers(self._optimizers)
            restoration.of_scaler(self._scaler)
            restoration.of_generators(self._generators())
            restoration.carry_out()
        return progress

    def _generators(self) -> dict[str, torch.Generator]:
        generators = {"random.cpu": torch.default_generator}
        first = next(self._model.parameters(), None)
        if first is not None and first.is_cuda:
            generators["random.cuda"] = torch.cuda.default_generators[first.device.index]
        return generators


def save_weights(file: str | Path, model: torch.nn.Module) -> None:
    """Writes only the parameters and buffers, under their own names."""
    _file.write(Path(file), model.state_dict(), {"format": "pt"})


def load_weights(file: str | Path, model: torch.nn.Module) -> None:
    """Loads only the parameters and buffers, from a checkpoint or any safetensors file of them."""
    with _file.opened(Path(file)) as handle:
        restoration = _Restoration(Path(file), handle)
        restoration.of_weights(model)
        restoration.carry_out()
