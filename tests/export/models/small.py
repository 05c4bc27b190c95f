"""These are the parts from which the tests make small models."""

import torch
from torch import nn


class Regression(nn.Module):
    def __init__(self, body, pick=lambda output: output):
        super().__init__()
        self.body, self.pick = body, pick

    def forward(self, *batch):
        return self.pick(self.body(*batch)).float().square().mean()


class Calling(nn.Module):
    """It has a counter, a buffer and a weight for its function to use."""

    def __init__(self, function):
        super().__init__()
        self.function, self.calls, self.kept = function, 0, None
        self.weight = nn.Parameter(torch.randn(4))
        self.register_buffer("mean", torch.zeros(4))

    def forward(self, x):
        return self.function(self, x)


def given(body, *shapes, optimizer=torch.optim.Adam, **options):
    """The last of its batches is shorter, and so are its sequences where a shape has None."""
    model = body if isinstance(body, Regression) else Regression(body)
    batches = [
        tuple(torch.randn(rows, *(size or length for size in shape)) for shape in shapes)
        for rows, length in ((4, 6), (4, 7), (3, 5))
    ]
    return model, optimizer(model.parameters(), 0.01, **options), batches


def around(function):
    """Makes a builder of a function of a module and a tensor, which has 4 columns."""

    def build():
        return given(nn.Sequential(nn.Linear(4, 4), Calling(function), nn.Linear(4, 4)), [4])

    return _described_as(function, build)


def changed(change):
    """Makes a builder of a function that is given the layers and the optimizer of a plain model."""

    def build():
        model, optimizer, batches = around(lambda module, x: x * module.weight)()
        scheduler = change(model.body, optimizer)
        return model, optimizer, batches, scheduler if hasattr(scheduler, "step") else None

    return _described_as(change, build)


def _described_as(function, build):
    build.__doc__ = function.__doc__
    return build


def builders_in(module):
    """Returns the public functions that are written in a file of models, by name."""
    return {
        name: build
        for name, build in vars(module).items()
        if getattr(build, "__module__", "") in (module.__name__, __name__)
        if name[0].islower() and name not in ("around", "changed", "given")
    }
