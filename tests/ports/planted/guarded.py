"""Ports that differ from torch on purpose, as people write them, and some that get that wrong."""

from tests.ports.planted import assign, faithful, in_scaler
from tests.ports.planted.faithful import f32

_Right = faithful.GradScaler


def _floor(lowest):
    return {"backed_off": lambda self: max(_Right.backed_off(self), lowest)}


def _ceiling(highest):
    return {"grown": lambda self: min(f32(self.value * self.growth), highest)}


def _hysteresis(count, is_refilled):
    def move(self):
        self.spent = getattr(self, "spent", 0) + self.any_overflow()
        if self.any_overflow() and self.spent < count:
            self.tracker = 0
        else:
            _Right.move(self)
        if not self.any_overflow() and is_refilled(self):
            self.spent = 0

    return {"move": move}


_MEGATRON = _hysteresis(2, lambda self: self.tracker == 0) | {
    "constructed": lambda self: assign(self, value=f32(self.value)),
    "backed_off": lambda self: max(f32(self.value * f32(self.backoff)), 1.0),
    "grown": lambda self: f32(self.value * f32(self.growth)),
}
_DESIGNS = {
    "floor 1": _floor(1.0),
    "floor 2": _floor(2.0),
    "floor 1, and then NaN": {
        "backed_off": lambda self: new if (new := _Right.backed_off(self)) >= 1 else float("nan")
    },
    "ceiling 2^24": _ceiling(2.0**24),
    "hysteresis 3": _hysteresis(3, lambda self: True),
    "hysteresis 3, refilled by growth": _hysteresis(3, lambda self: self.tracker == 0),
    "megatron": _MEGATRON,
    "megatron, stepping on overflows": _MEGATRON | {"skips": lambda self, optimizer: False},
    "megatron, doubling on overflows": _MEGATRON | {"backed_off": lambda self: self.value * 2},
}
DESIGNS = [in_scaler(name, "", **overrides) for name, overrides in _DESIGNS.items()]
