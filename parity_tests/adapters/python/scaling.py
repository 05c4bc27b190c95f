"""Calls on a port's `GradScaler`."""

import inspect
from collections.abc import Callable
from functools import cache
from typing import Any

import msgspec
import torch

from parity_tests.adapters.python.tensors import DEVICE, Tensors, output_of, tensor_of
from parity_tests.protocol import ops
from parity_tests.protocol.answers import Output, SavedState
from parity_tests.protocol.features import SCALER_FEATURES, Feature

_SETTINGS = ("growth_factor", "backoff_factor", "growth_interval")
_METHODS = {
    Feature.UNSCALE: ["unscale_"],
    Feature.STATE: ["state_dict", "load_state_dict"],
    Feature.SETTERS: [f"{verb}_{name}" for verb in ("get", "set") for name in _SETTINGS],
}


def offered_by_scaler(scaler_class: Any) -> set[Feature]:
    if scaler_class is None:
        return set()
    # An instance, since GradScaler may be a factory or a wrapper that forwards attributes.
    scaler = _construct(scaler_class, ops.NewScaler(4.0))
    lacking = {
        feature
        for feature, methods in _METHODS.items()
        if not all(hasattr(scaler, method) for method in methods)
    }
    if not _takes(scaler.update, "new_scale"):
        lacking.add(Feature.MANUAL_UPDATE)
    if not _takes(scaler_class, "enabled"):
        lacking.add(Feature.DISABLED)
    return set(SCALER_FEATURES - lacking)


class Scaling:
    def __init__(self, scaler_class: Any, tensors: Tensors, has_state: bool) -> None:
        self._scaler_class = scaler_class
        self._tensors = tensors
        self._has_state = has_state
        self._scaler: Any = None
        self._saved: Any = None
        self._loss: torch.Tensor | None = None

    def apply(self, op: ops.Op) -> Output | None:
        scaler = self._scaler
        match op:
            case ops.NewScaler():
                self._scaler = _construct(self._scaler_class, op)
            case ops.Backward():
                scaler.scale(self._tensors.loss_with(op.gradients)).backward()
            case ops.Step():
                scaler.step(self._tensors.optimizers[op.optimizer])
            case ops.Update():
                scaler.update()
            case ops.Unscale():
                scaler.unscale_(self._tensors.optimizers[op.optimizer])
            case ops.UpdateTo():
                scaler.update(new_scale=op.scale)
            case ops.Scale():
                tensor = tensor_of(op.values, getattr(torch, op.dtype))
                return output_of(scaler.scale(tensor.squeeze(0) if op.scalar else tensor))
            case ops.SetGrowthFactor() | ops.SetBackoffFactor() | ops.SetGrowthInterval():
                getattr(scaler, op.kind)(op.value)
            case ops.GetSettings():
                return Output("float64", [float(getattr(scaler, f"get_{n}")()) for n in _SETTINGS])
            case ops.Load():
                scaler.load_state_dict(_state_dict(op))
            case ops.Save():
                self._saved = scaler.state_dict()
            case ops.Restore():
                scaler.load_state_dict(self._saved)
            case ops.Forward():
                self._loss = None
                self._loss = self._tensors.model_loss(op)
                return output_of(self._loss)
            case ops.BackwardLoss() if self._loss is not None:
                scaler.scale(self._loss).backward()
        return None

    def read(self) -> tuple[float | None, SavedState | None, str]:
        """The scale and the saved state as far as they can be read, and what went wrong."""
        scale = state = None
        try:
            if self._scaler is not None:
                scale = float(self._scaler.get_scale())
                state = _saved_state(self._scaler.state_dict()) if self._has_state else None
        except Exception as error:
            return scale, state, f"{type(error).__name__}: {error}"
        return scale, state, ""


def _takes(function: Callable[..., object], name: str) -> bool:
    try:
        inspect.signature(function).bind_partial(**{name: None})
    except TypeError:
        return False
    except ValueError:  # a native function, which does not say
        return True
    return True


_class_takes = cache(_takes)


def _construct(scaler_class: Any, op: ops.NewScaler) -> Any:
    # By keyword, since ports order the factors differently. torch's defaults try the port's own.
    arguments = {} if op == ops.NewScaler() else msgspec.structs.asdict(op)
    if not _class_takes(scaler_class, "enabled"):
        arguments.pop("enabled", None)
    if _class_takes(scaler_class, "device"):
        arguments["device"] = DEVICE
    return scaler_class(**arguments)


def _state_dict(op: ops.Load) -> dict[str, Any]:
    state = {name: getattr(op, name) for name in ("scale", *_SETTINGS)}
    return state | {"_growth_tracker": op.growth_tracker} | ({"junk": 1} if op.extra_key else {})


def _saved_state(state: dict[str, Any]) -> SavedState:
    def read(key: str) -> Any:
        return None if key not in state else float(state[key])

    def count(key: str) -> int | None:
        return int(state[key]) if key in state and state[key] == int(state[key]) else None

    return SavedState(
        read("scale"),
        read("growth_factor"),
        read("backoff_factor"),
        count("growth_interval"),
        count("_growth_tracker"),
    )
