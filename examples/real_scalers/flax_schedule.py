"""amp-parity check --python flax_schedule --profile flax"""

import math

import jax.numpy as jnp
from flax.training.dynamic_scale import DynamicScale

OPTIONS = {}


class Schedule:
    def __init__(self, init_scale, **settings):
        self.scaler = DynamicScale(scale=jnp.float32(init_scale), **settings, **OPTIONS)

    def update(self, found_inf):
        # It moves its scale only while it takes a gradient.
        slope = math.inf if found_inf else 0.0
        self.scaler = self.scaler.value_and_grad(lambda weight: weight * slope)(1.0)[0]

    def get_scale(self):
        return float(self.scaler.scale)
