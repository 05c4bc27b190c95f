"""amp-parity check --python megatron_schedule --profile megatron"""

from unittest.mock import patch

import torch
from megatron.core.optimizer.grad_scaler import DynamicGradScaler

OPTIONS = {"min_scale": 1.0, "hysteresis": 2}


def _on_the_cpu(values, dtype, device):
    return torch.as_tensor(values, dtype=dtype)


class Schedule:
    def __init__(self, init_scale, **settings):
        with patch("torch.tensor", _on_the_cpu):  # it asks for CUDA
            self.scaler = DynamicGradScaler(init_scale, **settings, **OPTIONS)

    def update(self, found_inf):
        self.scaler.update(found_inf)

    def get_scale(self):
        return self.scaler.scale.item()
