"""ranks.py JOB ...: trains with torch's DDP, in a process for each job, and clips with torch.

A job is GROUP-MODE-WIDTH-SIZE-RANK, and leaves its last state in the file of that name.
"""

import multiprocessing
import sys
from datetime import timedelta

import torch
import torch._dynamo  # which DDP would import in each process
from safetensors.torch import save_file
from torch import distributed, nn
from torch.nn import functional

STEPS = 4


class Net(nn.Module):
    """It has each kind of parameter that DDP treats in a way of its own."""

    def __init__(self, width):
        super().__init__()
        kernel = torch.randn(16, 8, 3, 3).contiguous(memory_format=torch.channels_last)
        self.kernel = nn.Parameter(kernel)
        self.precise = nn.Parameter(torch.randn(50).double())
        self.frozen = nn.Parameter(torch.randn(16), requires_grad=False)
        self.unused = nn.Parameter(torch.randn(16))
        self.lone = nn.Parameter(torch.randn(16))
        self.huge = nn.Parameter(torch.zeros(1))  # the sum of its gradients would overflow
        self.wide = nn.Parameter(torch.randn(300_000))  # it fills the first bucket
        self.tail = nn.Parameter(torch.randn(width))
        self.last = nn.Parameter(torch.randn(70))
        self.register_buffer("memory", torch.randn(16))
        self.table = nn.Embedding(9, 4, sparse=True)
        self.norm = nn.BatchNorm2d(16)

    def forward(self, images, rows, uses_lone):
        features = self.norm(functional.conv2d(images, self.kernel)).tanh().sum((0, 2, 3))
        signal = features * self.frozen + self.memory.clone()
        signal = (signal * self.lone if uses_lone else signal).sin().mean()
        self.memory.add_(features.detach())
        loss = (self.table(rows) * signal).sin().sum()
        for each in (self.wide, self.tail, self.precise, self.last):
            loss = loss + (each * signal).sin().mean()
        return loss + (self.huge * 3e38).sum()


def train(job):
    _, mode, *numbers = job.split("-")
    width, size, rank = map(int, numbers)
    store = distributed.FileStore(job.rpartition("-")[0], size)
    distributed.init_process_group("gloo", None, timedelta(seconds=120), size, rank, store)
    torch.manual_seed(0 if mode == "unsynchronized" else rank)
    net = Net(width)
    torch.manual_seed(100 + rank)
    images, rows = torch.randn(STEPS, 2, 8, 4, 4), torch.randn(STEPS, 9).argsort(1)[:, :5]
    net.unused.requires_grad_(mode != "default")
    replica = nn.parallel.DistributedDataParallel(
        net, find_unused_parameters=mode != "default", broadcast_buffers=mode != "unsynchronized"
    )
    optimizer = torch.optim.SGD(net.parameters(), 0.5)
    for step in range(STEPS):
        optimizer.zero_grad()
        uses_lone = mode == "default" or step == rank + STEPS - size
        replica(images[step], rows[step], uses_lone).backward()
        optimizer.step()
    state = net.state_dict() | {
        f"{name}.grad": p.grad.to_dense()
        for name, p in net.named_parameters()
        if p.grad is not None
    }
    save_file({name: tensor.contiguous() for name, tensor in state.items()}, job)
    distributed.destroy_process_group()


def clip():
    dtypes = torch.float32, torch.bfloat16, torch.float16, torch.float64, torch.complex64
    results = {}
    torch.manual_seed(0)
    for trial in range(100):
        parameters = []
        for i in range(12):
            choice = int(torch.rand(1) * (1 + trial % 5))
            gradient = torch.randn(5).to(dtypes[choice])
            parameters.append(torch.zeros_like(gradient))
            parameters[-1].grad = gradient
            is_complex = gradient.is_complex()
            results[f"{trial}.{i}"] = torch.view_as_real(gradient) if is_complex else gradient
        results[f"{trial}.norm"] = nn.utils.clip_grad_norm_(parameters, 0.7).double().reshape(1)
    save_file(results, "clipped-in-python")


if __name__ == "__main__":
    torch.set_num_threads(1)
    fork = multiprocessing.get_context("fork")
    processes = [fork.Process(target=train, args=[job]) for job in sys.argv[1:]]
    for process in processes:
        process.start()
    clip()
    for process in processes:
        process.join()
    sys.exit(any(process.exitcode for process in processes))
