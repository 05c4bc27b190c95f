"""KERAS_BACKEND=torch amp-parity check --python keras_schedule --profile keras"""

import math

import keras

LACKS = ["factors"]


class Schedule:
    def __init__(self, init_scale, growth_interval):
        self.weights = [keras.Variable(0.0)]
        inner = keras.optimizers.SGD()
        self.scaler = keras.optimizers.LossScaleOptimizer(inner, init_scale, growth_interval)
        self.scaler.build(self.weights)

    def update(self, found_inf):
        gradient = keras.ops.convert_to_tensor(math.inf if found_inf else 0.0)
        self.scaler.apply([gradient], self.weights)

    def get_scale(self):
        return float(self.scaler.dynamic_scale.value)
