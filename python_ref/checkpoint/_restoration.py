"""A load in two phases: the plan, which only reads and finds problems, and then the changes."""

import math
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch.optim import Optimizer

from python_ref.checkpoint import _layout
from python_ref.checkpoint._file import CheckpointError
from python_ref.state.floats import FLOAT32_MAX

_MOST_NAMED = 12
_Keys = dict[str, str]  # from the name under a prefix to the name in the file


class Restoration:
    def __init__(self, file: Path, handle: Any) -> None:
        self._file, self._handle = file, handle
        self._metadata = handle.metadata() or {}
        self._is_checkpoint = self._metadata.get("format") == _layout.FORMAT
        self._problems: dict[str, list[str]] = defaultdict(list)
        self._changes: list[Callable[[], object]] = []
        if self._is_checkpoint and (version := self._metadata.get("version")) != _layout.VERSION:
            raise CheckpointError(f"{file} has version {version}. Upgrade amp-parity.")
        if self._is_checkpoint and "crc32" not in self._metadata:
            raise CheckpointError(f"{file} has lost its checksum. Use an earlier checkpoint.")

    def of_progress(self, expected: Mapping[str, str]) -> tuple[int, int, dict[str, str]]:
        if not self._is_checkpoint or len(self._under("model.")) == len(self._under("")):
            raise CheckpointError(
                f"{self._file} holds only weights, so no run can resume from it. "
                "Load it as weights (--weights)."
            )
        labels = _stripped(self._metadata, _layout.LABEL)
        for key, value in expected.items():
            if labels.get(key, value) != value:
                self._problems["other settings"].append(f"{key} is {labels[key]}, not {value}")
        return self._count("progress.step"), self._count("progress.position"), labels

    def of_weights(self, model: torch.nn.Module) -> None:
        weights = model.state_dict()
        keys = self._under("model." if self._is_checkpoint else "")
        if keys.keys() != weights.keys():
            keys, weights = _unwrapped(keys), _unwrapped(weights)
        for name, weight in weights.items():
            if (stored := self._take(keys, "", name, weight.shape)) is not None:
                self._changes.append(partial(weight.copy_, stored))
        self._reject_rest(keys, "")

    def of_optimizers(self, optimizers: Sequence[Optimizer]) -> None:
        keys = self._under("optimizer.")
        for index, optimizer in enumerate(optimizers):
            state_dict: dict[str, Any] = optimizer.state_dict() | {"state": {}}
            for position, group in enumerate(state_dict["param_groups"]):
                group["lr"] = self._number(keys, "optimizer.", f"{index}.group.{position}.lr")
            slots = ((p, group) for group in optimizer.param_groups for p in group["params"])
            for position, (parameter, group) in enumerate(slots):
                prefix = f"{index}.state.{position}."
                names = _state_names(optimizer, group)
                if names is None:
                    names = list(_stripped(keys, prefix))
                # A parameter that was never stepped has no state; any other has all of it.
                if any(prefix + name in keys for name in names):
                    shapes = {name: () if name == "step" else parameter.shape for name in names}
                    state_dict["state"][position] = {
                        name: self._take(keys, "optimizer.", prefix + name, shape)
                        for name, shape in shapes.items()
                    }
            self._changes.append(partial(_load_optimizer, optimizer, state_dict))
        self._reject_rest(keys, "optimizer.")

    def of_scaler(self, scaler: Any) -> None:
        keys = self._under("scaler.")
        if not scaler.is_enabled():
            return
        if not keys:
            self._problems["missing"].append(
                "the scaler, which was disabled or left out when this was saved"
            )
            return
        state = {key: self._number(keys, "scaler.", key) for key in _layout.SCALER_KEYS}
        counts = (state["growth_interval"], state["_growth_tracker"])
        if FLOAT32_MAX < abs(state["scale"]) < math.inf or not all(abs(n) < 2**31 for n in counts):
            self._problems["out of range"].append("the scaler's scale, interval or tracker")
            return
        state = {key: kind(state[key]) for key, kind in _layout.SCALER_KEYS.items()}
        self._changes.append(partial(scaler.load_state_dict, state))
        if hasattr(scaler, "load_skips"):  # torch's does not count them
            skips = (self._count("skips.total"), self._count("skips.consecutive"))
            self._changes.append(partial(scaler.load_skips, skips))

    def of_generators(self, generators: Mapping[str, torch.Generator]) -> None:
        for key, generator in generators.items():
            if key in self._under(""):
                state = self._handle.get_tensor(key)
                try:
                    generator.clone_state().set_state(state)  # a trial, on a copy
                except (RuntimeError, TypeError):
                    self._problems["misshapen"].append(key)
                self._changes.append(partial(generator.set_state, state))

    def carry_out(self) -> None:
        if self._problems:
            lines = [
                f"{self._file} does not fit this run, and nothing was loaded. "
                "Use the model and settings that saved it."
            ]
            for kind, found in sorted(self._problems.items()):
                more = f" and {len(found) - _MOST_NAMED} more" if found[_MOST_NAMED:] else ""
                lines.append(f"  {kind}: {'; '.join(found[:_MOST_NAMED])}{more}")
            raise CheckpointError("\n".join(lines))
        for change in self._changes:
            change()

    def _under(self, prefix: str) -> _Keys:
        names = self._handle.keys()
        return _stripped({name: name for name in names}, prefix)

    def _take(
        self, keys: _Keys, prefix: str, name: str, shape: Sequence[int]
    ) -> torch.Tensor | None:
        if name not in keys:
            self._problems["missing"].append(prefix + name)
            return None
        stored: torch.Tensor = self._handle.get_tensor(keys.pop(name))
        if stored.shape != tuple(shape):
            self._problems["misshapen"].append(
                f"{prefix}{name} is {[*stored.shape]}, not {[*shape]}"
            )
            return None
        return stored

    def _number(self, keys: _Keys, prefix: str, name: str) -> float:
        stored = self._take(keys, prefix, name, ())
        return 0 if stored is None else float(stored)

    def _count(self, key: str) -> int:
        """0 if it is not there, as in a converted file."""
        keys = self._under("")
        count = self._number(keys, "", key) if key in keys else 0
        if not 0 <= count < math.inf:
            self._problems["out of range"].append(key)
            return 0
        return int(count)

    def _reject_rest(self, keys: _Keys, prefix: str) -> None:
        for name in keys:
            self._problems["unexpected"].append(prefix + name)


def _load_optimizer(optimizer: Optimizer, state_dict: dict[str, Any]) -> None:
    # It would keep these very tensors, which are views of the file. So they are copied, and the
    # old state is dropped first to make room.
    optimizer.state.clear()
    for state in state_dict["state"].values():
        state.update({name: tensor.clone() for name, tensor in state.items()})
    optimizer.load_state_dict(state_dict)


def _state_names(optimizer: Optimizer, group: Mapping[str, Any]) -> list[str] | None:
    """What a stepped parameter has, or None for a kind of optimizer that Java lacks."""
    velocity = ["momentum_buffer"] * bool(group.get("momentum"))
    match optimizer:
        case torch.optim.Adam():  # and AdamW
            return ["step", "exp_avg", "exp_avg_sq", *["max_exp_avg_sq"] * group["amsgrad"]]
        case torch.optim.RMSprop():
            return ["step", "square_avg", *["grad_avg"] * group["centered"], *velocity]
        case torch.optim.SGD():
            return velocity
    return None


def _stripped(named: Mapping[str, Any], prefix: str) -> dict[str, Any]:
    return {key.removeprefix(prefix): item for key, item in named.items() if key.startswith(prefix)}


def _unwrapped(named: dict[str, Any]) -> dict[str, Any]:
    """Without the prefixes that data-parallel and compiled models put before every key."""
    for wrapper in ("module.", "_orig_mod."):
        if named and len(inner := _stripped(named, wrapper)) == len(named):
            return _unwrapped(inner)
    return named
