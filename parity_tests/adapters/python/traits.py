"""Finds out, by trying, what a Python port offers and what stays unseen."""

import inspect
import math
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

import torch
from torch.amp.grad_scaler import GradScaler

from parity_tests.adapters.python.borrowed import adds_nothing
from parity_tests.adapters.python.optimizer import LostArguments, Sgd
from parity_tests.adapters.python.scaling import SETTINGS, construct, state_dict, takes
from parity_tests.adapters.python.values import tensor_of
from parity_tests.protocol import ops
from parity_tests.protocol.features import WITH_A_SCALER, WITH_AUTOCAST, WITH_EITHER, Feature

_METHODS = {
    Feature.UNSCALE: ["unscale_"],
    Feature.STATE: ["state_dict", "load_state_dict"],
    Feature.SETTERS: [f"{verb}_{name}" for verb in ("get", "set") for name in SETTINGS],
}


class Traits:
    """A call that throws here is a fault, which the cases will show."""

    def __init__(self, scaler_class: Any, autocast: Any) -> None:
        self.offers = set(WITH_EITHER)
        self.borrowed: list[str] = []
        self.unseen: list[str] = []
        self.reuses_regions = self.is_enabled_by_default = False
        self.forwards = False  # whether step takes more arguments, which are the optimizer's
        if scaler_class is not None:
            self._try_scaler(scaler_class)
        if autocast is not None:
            self._try_autocast(autocast)
        if scaler_class is not None and autocast is not None:
            self.offers.add(Feature.MODEL)

    def _try_scaler(self, scaler_class: Any) -> None:
        # An instance, since GradScaler may be a factory or a wrapper that forwards attributes.
        scaler = construct(scaler_class, ops.NewScaler(4.0))
        has = {f: all(hasattr(scaler, name) for name in names) for f, names in _METHODS.items()} | {
            Feature.DEFAULTS: True,
            Feature.MANUAL_UPDATE: takes(scaler.update, "new_scale"),
            Feature.DISABLED: takes(scaler_class, "enabled"),
            Feature.FUSED: _trial(scaler_class, fused=True) != _trial(scaler_class, fused=False),
        }
        self.offers |= WITH_A_SCALER | {feature for feature in has if has[feature]}
        self.forwards = _takes_arguments_for_the_optimizer(scaler_class)
        self._note_order(scaler_class, GradScaler)
        if adds_nothing(scaler, GradScaler):
            self.borrowed.append(Feature.SCALER)
        with suppress(Exception):
            if more := scaler.state_dict().keys() - state_dict(ops.Load()).keys():
                self.unseen.append(f"the saved {', '.join(sorted(map(str, more)))}")

    def _try_autocast(self, autocast: Any) -> None:
        self.offers |= WITH_AUTOCAST
        enabled = _parameters(autocast).get("enabled")
        self.is_enabled_by_default = bool(enabled and enabled.default is not enabled.empty)
        self._note_order(autocast, torch.autocast)
        with suppress(Exception):
            region = autocast(device_type="cpu", enabled=True)
            if adds_nothing(region, torch.autocast):
                self.borrowed.append(Feature.AUTOCAST)
            for _ in range(2):
                with region:
                    pass
            self.reuses_regions = True
        if not self.reuses_regions:
            self.unseen.append("a second use of one region object, which it refuses")

    def _note_order(self, own: Any, torchs: Any) -> None:
        """We pass arguments by keyword, and a user's loop may not."""
        order = list(_parameters(torchs))
        given = _parameters(own).items()
        names = [name for name, p in given if name in order and p.kind is not p.KEYWORD_ONLY]
        if names != sorted(names, key=order.index):
            self.unseen.append(f"{torchs.__name__}'s arguments by position, in another order")


def _parameters(function: Any) -> Mapping[str, inspect.Parameter]:
    try:
        return inspect.signature(function).parameters
    except ValueError:  # a native function, which does not say
        return {}


def _takes_arguments_for_the_optimizer(scaler_class: Any) -> bool:
    """By trying, since a wrapper may take any arguments for a step that takes none."""
    weight = torch.nn.Parameter(tensor_of([1.0], torch.float32))
    optimizer = Sgd([[weight]], lambda own: None)
    optimizer.due = {"argument": 1}
    try:
        scaler = construct(scaler_class, ops.NewScaler(4.0))
        scaler.scale(weight.sum()).backward()
        scaler.step(optimizer, **optimizer.due)
    except Exception as error:
        return isinstance(error, LostArguments)
    return True


def _trial(scaler_class: Any, fused: bool) -> list[str]:
    """A port that treats a fused optimizer like any other is right, though not in torch's way."""
    seen: list[str] = []
    for gradient, unscales in ((1.0, False), (math.inf, False), (1.0, True), (math.inf, True)):
        weight = torch.nn.Parameter(tensor_of([1.0], torch.float32))
        optimizer = Sgd(
            [[weight]],
            lambda own: seen.append(
                f"{hasattr(own, 'found_inf')} {own.param_groups[0]['params'][0].grad}"
            ),
            fused=fused,
        )
        try:
            scaler = construct(scaler_class, ops.NewScaler(4.0))
            scaler.scale((weight * gradient).sum()).backward()
            if unscales and hasattr(scaler, "unscale_"):
                scaler.unscale_(optimizer)
            scaler.step(optimizer)
            scaler.update()
            seen.append(f"{weight.item()} {weight.grad} {scaler.get_scale()}")
        except Exception:
            seen.append("rejected")
    return seen
