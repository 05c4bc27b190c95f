"""amp-parity check --python jmp_schedule --profile jmp"""

import jax.numpy as jnp
import jmp

OPTIONS = {"min_loss_scale": 1.0}


class Schedule:
    def __init__(self, init_scale, growth_factor, backoff_factor, growth_interval):
        # It has one factor, by which it also divides.
        self.scaler = jmp.DynamicLossScale(
            jnp.float32(init_scale), period=growth_interval, factor=growth_factor, **OPTIONS
        )

    def update(self, found_inf):
        self.scaler = self.scaler.adjust(jnp.bool(not found_inf))

    def get_scale(self):
        return float(self.scaler.loss_scale)
