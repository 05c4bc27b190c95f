"""Only the schedules of the planted ports."""

from tests.ports.planted import switch


class Schedule:
    def __init__(self, init_scale, growth_factor, backoff_factor, growth_interval):
        self._scaler = switch.GradScaler(
            "cpu",
            init_scale=init_scale,
            growth_factor=growth_factor,
            backoff_factor=backoff_factor,
            growth_interval=growth_interval,
        )

    def update(self, found_inf):
        self._scaler.value = switch.faithful.f32(self._scaler.value)
        self._scaler.flags = {None: found_inf}
        self._scaler.move()

    def get_scale(self):
        return self._scaler.value
