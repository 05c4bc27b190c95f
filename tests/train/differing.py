"""These models are not quite the same on Python's sides of `train` as when they are exported."""

import os
from itertools import count
from pathlib import Path

import torch
from torch import nn
from torch.nn import functional

IS_A_SIDE = "RANK" in os.environ
_calls = count(1)  # it outlives a model, so only a new process repeats a run


class Layer(nn.Module):
    def __init__(self, fault=""):
        super().__init__()
        self.up, self.down, self.fault = nn.Linear(16, 64), nn.Linear(64, 16), fault

    def forward(self, x):
        fault = self.fault if IS_A_SIDE and self.fault and next(_calls) >= 3 else ""
        y = self.up(x[:, :]).float()
        y = functional.gelu(y, approximate="tanh" if fault == "gelu" else "none")  # gelu
        if fault == "hook":
            y.register_hook(lambda gradient: gradient * 2)
        return self.down(functional.dropout(y, 0.1, self.training)).relu_() + x


class Model(nn.Module):
    def __init__(self, fault):
        super().__init__()
        self.layers = nn.Sequential(Layer(), Layer(fault), Layer())

    def forward(self, x):
        return (self.layers(x) * torch.tensor(0.5)).square().mean()


def plain(fault=""):
    model = Model(fault)
    return model, torch.optim.AdamW(model.parameters()), [(x,) for x in torch.randn(5, 8, 16)]


def gelu():
    return plain("gelu")


def hook():
    return plain("hook")


def only_once():
    if not IS_A_SIDE:
        Path("built").touch(exist_ok=False)
    return gelu()
