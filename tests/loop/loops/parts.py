"""What the loops are made of. Nothing here sets a seed."""

import torch
from torch import nn
from torch.amp import GradScaler
from torch.nn.functional import mse_loss


def network(*middle):
    return nn.Sequential(nn.Linear(4, 8), *middle, nn.Tanh(), nn.Linear(8, 1))


def setup(*middle, kind=torch.optim.Adam, **options):
    model = network(*middle)
    return model, kind(model.parameters(), **{"lr": 0.01} | options), GradScaler("cpu", 1024.0)


def batches(count=6):
    for _ in range(count):
        x = torch.randn(8, 4)
        yield x, x.sum(1, keepdim=True)


def half(**options):
    return torch.autocast("cpu", torch.float16, **options)


def loss_of(model, batch):
    with half():
        return mse_loss(model(batch[0]), batch[1])


def backward(model, optimizer, scaler, batch):
    optimizer.zero_grad()
    scaler.scale(loss_of(model, batch)).backward()


def step(optimizer, scaler):
    scaler.step(optimizer)
    scaler.update()


def train(model, optimizer, scaler, data=None):
    for batch in data or batches():
        backward(model, optimizer, scaler, batch)
        step(optimizer, scaler)
    return model


def loops_in(module):
    defined = (f for f in vars(module).values() if getattr(f, "__module__", "") == module.__name__)
    return [function for function in defined if not function.__name__.startswith("_")]
