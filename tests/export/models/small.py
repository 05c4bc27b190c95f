"""Small models as users write them: some that export, and some that must be refused."""

import random

import torch
from torch import nn


class Regression(nn.Module):
    def __init__(self, body, pick=lambda output: output):
        super().__init__()
        self.body, self.pick = body, pick

    def forward(self, *batch):
        return self.pick(self.body(*batch)).float().square().mean()


class Calling(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function, self.calls = function, 0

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
    return given(nn.Sequential(nn.Linear(4, 4), Calling(function), nn.Linear(4, 4)), [4])


def lstm():
    body = nn.LSTM(4, 8, 2, batch_first=True, dropout=0.1, bidirectional=True)
    return given(Regression(body, lambda output: output[0]), [6, 4])


def gru():
    body = Regression(nn.GRU(4, 8, batch_first=True), lambda output: output[1])
    return given(body, [6, 4], optimizer=torch.optim.RMSprop, centered=True, momentum=0.5)


def encoder_decoder():
    return given(nn.Transformer(8, 2, 1, 1, 16, batch_first=True), [None, 8], [5, 8], fused=True)


def channels_last():
    body = nn.Sequential(
        nn.Conv2d(3, 8, 3), nn.BatchNorm2d(8), nn.ReLU(inplace=True), nn.MaxPool2d(2),
        nn.Upsample(scale_factor=2), nn.ConvTranspose2d(8, 4, 2), nn.GroupNorm(2, 4),
    )  # fmt: skip
    body.to(memory_format=torch.channels_last)
    return given(body, [3, 8, 8], optimizer=torch.optim.SGD, momentum=0.9, nesterov=True)


def spectral_norm():
    layer = nn.utils.parametrizations.spectral_norm(nn.Linear(4, 4))
    return given(nn.Sequential(layer, nn.GELU(), layer), [4])


def arithmetic():
    def function(module, x):
        x = torch.where(x > 0, x, 0.1 * x).clone()
        x *= 1.1
        x[:, 0] = 1 - x[:, 1] / 3
        with torch.autocast("cpu", torch.bfloat16):
            x = x @ torch.eye(4) * x.shape[0] ** -0.5
        first, second = x.float().chunk(2, dim=1)
        return torch.cat([second, first.clamp(max=float("inf"))], 1)[:, torch.tensor([1, 0, 3, 2])]

    return around(function)


def branch_on_a_size():
    return around(lambda module, x: x * 2 if x.shape[0] > 3 else x)


def branch_on_a_value():
    return around(lambda module, x: x * 2 if x.sum() > 0 else x)


def python_randomness():
    return around(lambda module, x: x * random.random())


def python_counter():
    def function(module, x):
        module.calls += 1
        return x * module.calls

    return around(function)


class Reversal(torch.autograd.Function):
    @staticmethod
    def forward(context, x):
        return x.clone()

    @staticmethod
    def backward(context, gradient):
        return -gradient


def custom_backward():
    return around(lambda module, x: Reversal.apply(x))


def hook_on_an_activation():
    def function(module, x):
        if x.requires_grad:
            x.register_hook(torch.neg)
        return x

    return around(function)


def hook_on_a_parameter():
    model, *rest = around(lambda module, x: x)
    next(model.parameters()).register_hook(torch.neg)
    return model, *rest


@torch.library.custom_op("mine::double", mutates_args=())
def double(x: torch.Tensor) -> torch.Tensor:
    return x * 2


double.register_fake(torch.empty_like)


def custom_operator():
    return around(lambda module, x: x + double(x.detach()))


def adagrad():
    return given(nn.Linear(4, 4), [4], optimizer=torch.optim.Adagrad)


def maximizing():
    return given(nn.Linear(4, 4), [4], maximize=True)


def batches_of_dicts():
    model, optimizer, _ = given(nn.Linear(4, 4), [4])
    return model, optimizer, [{"x": torch.ones(2, 4)}]


def only_a_model():
    return nn.Linear(4, 4)
