"""Calls on a port's `GradScaler`."""

import inspect
from collections.abc import Callable
from contextlib import suppress
from functools import cache
from typing import Any, assert_never

import msgspec
import torch
from torch.amp.grad_scaler import GradScaler

from parity_tests.adapters.python.borrowed import adds_nothing
from parity_tests.adapters.python.tensors import DEVICE, Tensors, output_of, tensor_of
from parity_tests.protocol import ops
from parity_tests.protocol.answers import Output, SavedState
from parity_tests.protocol.features import WITH_A_SCALER, Feature

_SETTINGS = ("growth_factor", "backoff_factor", "growth_interval")
_NUMBERS, _COUNTS = ("scale", *_SETTINGS[:2]), ("growth_interval", "_growth_tracker")
_METHODS = {
    Feature.UNSCALE: ["unscale_"],
    Feature.STATE: ["state_dict", "load_state_dict"],
    Feature.SETTERS: [f"{verb}_{name}" for verb in ("get", "set") for name in _SETTINGS],
}


def traits_of(scaler_class: Any) -> tuple[set[Feature], list[str], list[str]]:
    """For the greeting: what it offers, whether it is torch's own, and what stays unseen."""
    if scaler_class is None:
        return set(), [], []
    # An instance, since GradScaler may be a factory or a wrapper that forwards attributes.
    scaler = _construct(scaler_class, ops.NewScaler(4.0))
    offers = {
        *WITH_A_SCALER,
        Feature.DEFAULTS,
        *(f for f, methods in _METHODS.items() if all(hasattr(scaler, m) for m in methods)),
    }
    if _takes(scaler.update, "new_scale"):
        offers.add(Feature.MANUAL_UPDATE)
    if _takes(scaler_class, "enabled"):
        offers.add(Feature.DISABLED)
    unseen = []
    with suppress(Exception):  # it has no state, or a fault that the cases will show
        if more := scaler.state_dict().keys() - _state_dict(ops.Load()).keys():
            unseen.append(f"the saved {', '.join(sorted(map(str, more)))}")
    return offers, [Feature.SCALER] * adds_nothing(scaler, GradScaler), unseen


class Scaling:
    def __init__(self, scaler_class: Any, tensors: Tensors, has_state: bool) -> None:
        self._scaler_class = scaler_class
        self._tensors = tensors
        self._has_state = has_state
        self._scaler: Any = None
        self._saved: Any = None
        self._loss: torch.Tensor | None = None

    def apply(self, op: ops.ScalerOp | ops.NewScaler | ops.Forward) -> Output | None:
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
            case ops.BackwardLoss():
                if self._loss is not None:
                    scaler.scale(self._loss).backward()
            case _:
                assert_never(op)
        return None

    def read(self) -> tuple[float | None, SavedState | None, dict[str, str]]:
        """The scale, the saved state, and what was thrown in the place of either."""
        scale = state = None
        thrown = {}
        if self._scaler is not None:
            try:
                scale = float(self._scaler.get_scale())
            except Exception as error:
                thrown["scale"] = f"{type(error).__name__}: {error}"
            try:
                state = _saved_state(self._scaler.state_dict()) if self._has_state else None
            except Exception as error:
                thrown["state"] = f"{type(error).__name__}: {error}"
        return scale, state, thrown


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
    numbers: list[Any] = [float(state[key]) if key in state else None for key in _NUMBERS]
    counts = [_whole(state[key]) if key in state else None for key in _COUNTS]
    return SavedState(*numbers, *counts)


def _whole(count: Any) -> int:
    if count != int(count):
        raise ValueError(f"{count} is saved where a whole number is due.")
    return int(count)
