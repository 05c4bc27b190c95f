"""A script for several ranks. Its first argument names the way in which they train."""

import os
import socket
import sys

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel


def train(rank, way):
    dist.init_process_group("nccl", rank=rank, world_size=int(os.environ["WORLD_SIZE"]))
    torch.cuda.set_device(rank)
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(4, 8), nn.Tanh(), nn.Linear(8, 1)).cuda()
    torch.manual_seed(rank)
    by_hand = way == "looks-before-it-sums"
    forward = model if by_hand else DistributedDataParallel(model, device_ids=[rank])
    optimizer = torch.optim.Adam(model.parameters())
    scaler = torch.amp.GradScaler(init_scale=1024, enabled="bfloat16" not in way)
    for x in torch.randn(6, 8, 4, device=rank):
        optimizer.zero_grad()
        with torch.autocast("cuda", torch.bfloat16 if "bfloat16" in way else torch.float16):
            loss = forward(x).square().mean()
        is_bad = ~loss.isfinite()
        if way == "drops-together":
            dist.all_reduce(is_bad, dist.ReduceOp.MAX)
        if way.startswith("drops") and is_bad:
            continue
        if way == "waits-alone" and is_bad and rank == 1:
            dist.recv(torch.zeros(1), src=0)  # rank 1 waits
        if way == "inf-alone" and loss.isinf():
            continue
        if way == "exits" and is_bad:
            sys.exit(1)
        scaler.scale(loss).backward()  # rank 0 waits
        if by_hand:
            scaler.unscale_(optimizer)  # looks
            for parameter in model.parameters():
                dist.all_reduce(parameter.grad)
        if way != "bfloat16-steps-alone" or not is_bad:
            scaler.step(optimizer)  # steps
            scaler.update()
    dist.destroy_process_group()


if __name__ == "__main__":
    if "RANK" in os.environ:
        train(int(os.environ["RANK"]), sys.argv[1])
    else:
        with socket.create_server(("127.0.0.1", 0)) as free:
            os.environ["MASTER_PORT"] = str(free.getsockname()[1])
        os.environ |= {"MASTER_ADDR": "127.0.0.1", "WORLD_SIZE": str(torch.cuda.device_count())}
        torch.multiprocessing.spawn(train, args=(sys.argv[1],), nprocs=torch.cuda.device_count())
