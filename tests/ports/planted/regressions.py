"""A planted fault, and then a change to the very behaviour that its known failures are about."""

import math

import torch

from tests.ports.planted import assign, in_autocast, in_scaler
from tests.ports.planted.faithful import GradScaler as Scaler
from tests.ports.planted.faithful import autocast as Region
from tests.ports.planted.faithful import f32


def _below_one(value):
    return lambda self: value if Scaler.backed_off(self) < 1 else Scaler.backed_off(self)


def _fills(self, optimizer):
    for gradient in self.gradients(optimizer):
        gradient.fill_(1)


def _scaler(name, **overrides):
    return in_scaler(name, None, **overrides)


def _nan_at_a_rare_backoff(self):
    return math.nan if self.backoff == 0.9 else max(Scaler.backed_off(self), 1.0)


# It has a floor at 1, and no named case has this backoff.
UNNAMED = _scaler("then NaN at a rare backoff", backed_off=_nan_at_a_rare_backoff)
# By the fault that is pinned first.
REGRESSIONS = [
    ("floor at 1", _scaler("then NaN", backed_off=_below_one(math.nan))),
    ("floor at 1", _scaler("then a floor of 2", backed_off=_below_one(2.0))),
    (
        "grows one step late",
        _scaler("then by 1000", grown=lambda self: f32(self.value * 1000)),
    ),
    (
        "forgives the first overflow",
        _scaler("then never backs off", backed_off=lambda self: self.value),
    ),
    (
        "forgives the first overflow",
        _scaler("then doubles", backed_off=lambda self: f32(self.value * 2)),
    ),
    (
        "forgives the first overflow",
        _scaler("then steps on NaN", overflowed=lambda self, g: g.isinf().any()),
    ),
    ("zeroes skipped gradients", _scaler("then fills them with ones", skipped=_fills)),
    (
        "grows to infinity",
        _scaler("then grows to zero", grown=lambda self: f32(self.value * self.growth) % 2.0**128),
    ),
    (
        "renames saved keys",
        _scaler("then saves nothing", state_dict=lambda self: {}),
    ),
    (
        "takes update with no step",
        _scaler("then backs off in it", any_overflow=lambda self: all(self.flags.values())),
    ),
    (
        "scales with a number",
        _scaler("then in float64", multiply_loss=lambda self, loss: loss.double() * self.value),
    ),
    (
        "float16 becomes bfloat16",
        in_autocast(
            "then switches off too",
            None,
            constructed=lambda self: assign(self, enabled=self.enabled and not self.was_float16),
            chosen_dtype=lambda self, dtype: (
                assign(self, was_float16=(self.device, dtype) == ("cpu", torch.float16))
                or (torch.bfloat16 if self.was_float16 else Region.chosen_dtype(self, dtype))
            ),
        ),
    ),
]
