"""python -m tests.ports.deepspeed_optimizers fused|unfused runs the fp16 optimizers of DeepSpeed.

Each has a copy of the schedule. It prints lines as real_scalers.py does, with each step's size.
"""

import json
import math
import random
import sys

import deepspeed.comm.torch
import torch
from deepspeed.runtime.fp16.fused_optimizer import FP16_Optimizer
from deepspeed.runtime.fp16.unfused_optimizer import FP16_UnfusedOptimizer
from deepspeed.runtime.precision_config import DeepSpeedFP16Config

from tests.ports.real_scalers import moves_of

KINDS = {"fused": FP16_Optimizer, "unfused": FP16_UnfusedOptimizer}
CONFIGURATIONS = {
    "deepspeed": {},
    "deepspeed,min_scale=2,hysteresis=1": {"min_loss_scale": 2, "hysteresis": 1},
    "deepspeed,consecutive_hysteresis=true": {"consecutive_hysteresis": True},
}


class Training:
    """The true gradient and the rate are 1, so a right step has the size 1."""

    def __init__(self, kind, **options):
        config = DeepSpeedFP16Config(initial_scale_power=3, loss_scale_window=2, **options)
        self.weight, self.steps = torch.ones(1, dtype=torch.float16, requires_grad=True), []
        self.optimizer = kind(
            torch.optim.SGD([self.weight], lr=1),
            dynamic_loss_scale=True,
            dynamic_loss_args=config.dynamic_loss_scale_args(),
            verbose=False,
        )

    def update(self, found_inf):
        before = self.weight.item()
        self.optimizer.zero_grad()
        self.weight.grad = torch.full_like(self.weight, math.inf if found_inf else self.get_scale())
        self.optimizer.step()
        self.steps.append(before - self.weight.item())

    def get_scale(self):
        return self.optimizer.loss_scale


if __name__ == "__main__":
    torch.distributed.init_process_group(
        "gloo", store=torch.distributed.HashStore(), rank=0, world_size=1
    )
    deepspeed.comm.torch.build_shm_op = lambda: None  # one rank does not need its C++ built
    deepspeed.init_distributed("gloo")
    history = "".join(random.Random(0).choices(".x", k=500))
    for profile, options in CONFIGURATIONS.items():
        training = Training(KINDS[sys.argv[1]], **options)
        moves = list(moves_of(training, history))
        run = {"profile": profile, "settings": {"init_scale": 8.0, "growth_interval": 2}}
        print(json.dumps(run | {"history": history, "moves": moves, "steps": training.steps}))
