"""amp-parity check --python deepspeed_schedule --profile deepspeed"""

import deepspeed.comm
from deepspeed.runtime.fp16.loss_scaler import DynamicLossScaler

LACKS = ["factors"]
OPTIONS = {
    "min_scale": 1.0,
    "delayed_shift": 2,
    "consecutive_hysteresis": False,
    "raise_error_at_min_scale": False,
}
deepspeed.comm.get_rank = lambda: 1  # rank 0 logs each overflow, and there is no process group


class Schedule:
    def __init__(self, init_scale, growth_interval):
        self.scaler = DynamicLossScaler(init_scale, growth_interval, **OPTIONS)

    def update(self, found_inf):
        self.scaler.update_scale(found_inf)

    def get_scale(self):
        return self.scaler.loss_scale
