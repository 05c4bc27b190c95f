"""A load in two phases: the plan, which only reads and finds problems, and then the changes."""

import math
import warnings
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn.parameter import is_lazy
from torch.optim import Optimizer

from python_ref.checkpoint import _layout, _weights
from python_ref.checkpoint._file import CheckpointError, Stored
from python_ref.state.floats import FLOAT32_MAX

_MOST_NAMED = 12
_Keys = dict[str, str]  # from the name under a prefix to the name in the file


class Restoration:
    def __init__(self, stored: Stored, rank: int = 0) -> None:
        self._file, self._stored, self._rank = stored.file, stored, rank
        self._is_checkpoint = stored.metadata.get("format") == _layout.FORMAT
        self._problems: dict[str, list[str]] = defaultdict(list)
        self._changes: list[Callable[[], object]] = []
        if self._is_checkpoint and (version := stored.metadata.get("version")) != _layout.VERSION:
            raise CheckpointError(f"{self._file} has version {version}. Upgrade amp-parity.")
        has_extras = _layout.EXTRAS in stored.keys
        self._extras = _layout.read_extras(stored[_layout.EXTRAS]) if has_extras else {}

    def of_progress(self, expected: Mapping[str, str]) -> tuple[int, int, dict[str, str]]:
        if not self._is_checkpoint or len(self._under("model.")) == len(self._under("")):
            raise CheckpointError(
                f"{self._file} holds only weights, so no run can resume from it. "
                "Load it as weights (--weights)."
            )
        labels = _stripped(self._stored.metadata, _layout.LABEL)
        for key, value in expected.items():
            if labels.get(str(key), str(value)) != str(value):
                self._problems["other settings"].append(f"{key} is {labels[str(key)]}, not {value}")
        return self._count("progress.step"), self._count("progress.position"), labels

    def of_weights(self, model: torch.nn.Module) -> None:
        prefix = "model." if self._is_checkpoint else ""
        keys, extra = self._under(prefix), _stripped(self._extras.get("weights", {}), prefix)
        sources, others = _weights.matched([*keys, *extra], model)
        state = model.state_dict()  # which also carries each module's version
        for name, present in state.items():
            if name not in sources:
                self._problems["missing"].append(name)
                continue
            state[name] = (
                extra[source] if (source := sources[name]) in extra else self._own(keys[source])
            )
            if not torch.is_tensor(present) or name.endswith("_extra_state") or is_lazy(present):
                continue
            if present.is_meta:
                self._problems["on the meta device, and in need of to_empty()"].append(name)
            elif (
                self._has_shape(name, state[name], present.shape)
                and present.layout != torch.strided
            ):
                state[name] = state[name].to_sparse(layout=present.layout)
        self._reject(others, "")
        self._changes.append(partial(model.load_state_dict, state))

    def of_optimizers(self, optimizers: Sequence[Optimizer]) -> None:
        keys = self._under("optimizer.")
        for index, optimizer in enumerate(optimizers):
            saved = {"state": {}, "param_groups": []} | self._extras.get("optimizers", {}).get(
                index, {}
            )
            if (kind := saved.pop("kind", None)) not in (None, type(optimizer).__name__):
                self._problems["other settings"].append(f"optimizer {index} was a {kind}")
            groups = optimizer.state_dict()["param_groups"]
            for position, group in enumerate(groups):
                rate = self._number(keys, "optimizer.", f"{index}.group.{position}.lr")
                group["lr"] = (
                    group["lr"].new_tensor(rate) if torch.is_tensor(group.get("lr")) else rate
                )
                group |= (*saved["param_groups"][position:], {})[0]
            slots = ((p, group) for group in optimizer.param_groups for p in group["params"])
            for position, slot in enumerate(slots):
                state = self._state_of(optimizer, *slot, keys, f"{index}.state.{position}.")
                if state := state | saved["state"].get(position, {}):
                    saved["state"][position] = state
            self._changes.append(
                partial(_load_optimizer, optimizer, saved | {"param_groups": groups})
            )
        self._reject(keys, "optimizer.")

    def _state_of(
        self, optimizer: Optimizer, parameter: Tensor, group: Any, keys: _Keys, prefix: str
    ) -> dict[str, Any]:
        names = _state_names(optimizer, group)
        if names is None:
            return {n: self._take(keys, "optimizer.", prefix + n) for n in _stripped(keys, prefix)}
        # A parameter that was never stepped has no state; any other has all of it.
        shape = None if is_lazy(parameter) else parameter.shape
        return {
            name: self._take(keys, "optimizer.", prefix + name, () if name == "step" else shape)
            for name in (names if any(prefix + name in keys for name in names) else ())
        }

    def of_schedulers(self, schedulers: Sequence[Any]) -> None:
        saved = self._extras.get("schedulers", [])
        if saved and not schedulers:
            warnings.warn(
                f"{self._file} has a scheduler that is not loaded. Give Checkpoint its schedulers.",
                stacklevel=3,
            )
        elif len(saved) != len(schedulers):
            self._problems["missing"].append(
                f"schedulers: it has {len(saved)} of {len(schedulers)}"
            )
        for index, (scheduler, state) in enumerate(zip(schedulers, saved, strict=False)):
            public = (key for key in state.keys() ^ scheduler.state_dict().keys() if key[0] != "_")
            if next(public, None) not in (None, "verbose"):  # which older versions of torch had
                self._problems["other settings"].append(f"scheduler {index} was of another kind")
            self._changes.append(partial(scheduler.load_state_dict, state))

    def of_scaler(self, scaler: Any) -> None:
        keys = self._under("scaler.")
        if scaler is None or not scaler.is_enabled():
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
            if key in self._stored.keys:
                state = self._own(key)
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
        return _stripped({key: key for key in self._stored.keys if key != _layout.EXTRAS}, prefix)

    def _own(self, key: str) -> Tensor:
        """This rank's, if the file has one for it."""
        own = f"rank.{self._rank}.{key}"
        return self._stored[own if own in self._stored.keys else key]

    def _take(
        self, keys: _Keys, prefix: str, name: str, shape: Sequence[int] | None = None
    ) -> Tensor | None:
        if name not in keys:
            self._problems["missing"].append(prefix + name)
            return None
        stored = self._stored[keys.pop(name)]
        return stored if shape is None or self._has_shape(prefix + name, stored, shape) else None

    def _has_shape(self, name: str, stored: Tensor, shape: Sequence[int]) -> bool:
        if stored.shape != tuple(shape):
            self._problems["misshapen"].append(f"{name} is {[*stored.shape]}, not {[*shape]}")
        return stored.shape == tuple(shape)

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

    def _reject(self, names: Iterable[str], prefix: str) -> None:
        for name in names:
            self._problems["unexpected"].append(prefix + name)


def _load_optimizer(optimizer: Optimizer, state_dict: dict[str, Any]) -> None:
    optimizer.state.clear()  # first, to make room
    parameters = [parameter for group in optimizer.param_groups for parameter in group["params"]]
    states = [state_dict["state"].get(position, {}) for position in range(len(parameters))]
    for parameter, state in zip(parameters, states, strict=True):
        state |= {name: _copied(value, parameter) for name, value in state.items()}
    optimizer.load_state_dict(state_dict)
    # It has cast all state to the parameter's dtype, though some keep their numbers in float32.
    for parameter, state in zip(parameters, states, strict=True):
        for name in state.keys() & {"mu_product", "eta", "mu"}:
            loaded = optimizer.state[parameter]
            loaded[name] = (
                state[name].to(loaded[name].device)
                if torch.is_tensor(state[name])
                else loaded[name]
            )


def _copied(value: Any, parameter: Tensor) -> Any:
    """Out of the file, and into the parameter's memory format, which a fused kernel relies on."""
    if not torch.is_tensor(value) or value.layout != torch.strided:
        return value
    if value.shape != parameter.shape or not value.dim():
        return value.clone()
    return torch.empty_like(parameter, dtype=value.dtype, requires_grad=False).copy_(value)


def _state_names(optimizer: Optimizer, group: Mapping[str, Any]) -> list[str] | None:
    """What a stepped parameter has, or None for a kind of optimizer that Java lacks."""
    velocity = ["momentum_buffer"] * bool(group.get("momentum"))
    match optimizer if type(optimizer) in _layout.IN_JAVA else None:
        case torch.optim.Adam():  # and AdamW
            return ["step", "exp_avg", "exp_avg_sq", *["max_exp_avg_sq"] * group["amsgrad"]]
        case torch.optim.RMSprop():
            return ["step", "square_avg", *["grad_avg"] * group["centered"], *velocity]
        case torch.optim.SGD():
            return velocity
    return None


def _stripped(named: Mapping[str, Any], prefix: str) -> dict[str, Any]:
    return {key.removeprefix(prefix): item for key, item in named.items() if key.startswith(prefix)}
