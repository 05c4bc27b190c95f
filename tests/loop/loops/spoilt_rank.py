"""A script for two ranks. Its argument is a factor on what the second one computes."""

import sys

import torch
import torch.distributed as dist

if __name__ == "__main__":
    dist.init_process_group("gloo")
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(4, 8))
    optimizer, scaler = torch.optim.Adam(model.parameters()), torch.amp.GradScaler("cpu", 16.0)
    for step, x in enumerate(torch.randn(6, 8, 4)):
        optimizer.zero_grad()
        with torch.autocast("cpu", torch.float16):
            hidden = model(x) * (int(sys.argv[1]) if dist.get_rank() and step % 2 else 1)
            scores = hidden @ hidden.T  # blamed
            loss = scores.softmax(-1).square().mean()
        scaler.scale(loss).backward()
        scaler.step(optimizer)
        scaler.update()
    dist.destroy_process_group()
