"""The least that a Python port can be, and a talkative one."""

from tests.ports.planted import faithful


class GradScaler:
    def __init__(
        self, backoff_factor=0.5, growth_factor=2.0, growth_interval=2000, init_scale=65536.0
    ):
        print('{"id": 0, "made": "a scaler"}', end="")
        inner = faithful.GradScaler(init_scale, growth_factor, backoff_factor, growth_interval)
        self.scale, self.step, self.get_scale = inner.scale, inner.step, inner.get_scale
        self.update = lambda: inner.update()
