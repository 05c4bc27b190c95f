"""The planted ports, with step and update as one call, and without two kinds of gradient."""

from tests.ports.planted import switch

LACKS = {"Sparse", "bfloat16"}


class GradScaler:
    def __init__(self, **settings):
        self._scaler = switch.GradScaler(**settings)

    def __getattr__(self, name):
        if name == "update":
            raise AttributeError(name)
        return getattr(self._scaler, name)

    def step(self, optimizer):
        self._scaler.step(optimizer)
        self._scaler.update()
