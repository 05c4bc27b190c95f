"""python_rank.py STEPS: under torchrun, what `Train mlp --steps STEPS --checkpoint run` does."""

import sys
from datetime import timedelta

import torch

from python_ref.workloads.settings import Settings
from python_ref.workloads.trainer import Trainer

torch.distributed.init_process_group("gloo", timeout=timedelta(seconds=20))
trainer = Trainer(Settings("mlp"), torch.amp)
for _ in range(int(sys.argv[1])):
    trainer.step()
trainer.save("run")
torch.distributed.destroy_process_group()
