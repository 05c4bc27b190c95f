"""Each of these must have eager torch's bits in Java."""

import functools
import math
from dataclasses import dataclass

import numpy
import torch
from torch import nn
from torch.nn import functional
from torch.utils.checkpoint import checkpoint

from tests.export.models.small import Regression, around, changed, given


def gru():
    body = Regression(nn.GRU(4, 8, batch_first=True), lambda output: output[1])
    return given(body, [None, 4], optimizer=torch.optim.RMSprop, centered=True, momentum=0.5)


def last_state_of_an_lstm():
    body = nn.LSTM(4, 8, 2, batch_first=True, dropout=0.1, bidirectional=True)
    return given(Regression(body, lambda output: output[1][0][-1]), [None, 4])


class _Packed(nn.LSTM):
    def forward(self, x, scores):
        lengths = (scores[:, 0].sigmoid() * x.size(1)).long() + 1
        packed = nn.utils.rnn.pack_padded_sequence(x, lengths, True, enforce_sorted=False)
        return nn.utils.rnn.pad_packed_sequence(super().forward(packed)[0], True)[0]


def packed_lstm():
    return given(_Packed(4, 4), [None, 4], [1])


def encoder_decoder():
    return given(nn.Transformer(8, 2, 1, 1, 16, batch_first=True), [None, 8], [5, 8], fused=True)


class _Padded(nn.TransformerEncoder):
    def forward(self, x):
        is_padding = torch.arange(x.size(1)) >= 2 + torch.arange(x.size(0))[:, None]
        return super().forward(x, src_key_padding_mask=is_padding)


def encoder_with_a_fast_path():
    """In evaluation under no_grad, torch turns its input into a nested tensor."""
    return given(_Padded(nn.TransformerEncoderLayer(8, 2, 16, batch_first=True), 1), [None, 8])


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


def first_batch_of_one_row():
    model, optimizer, batches = around(lambda module, x: x * 2 if len(x) > 3 else x.flip(0))()
    return model, optimizer, [(torch.randn(1, 4),), *batches]


@dataclass
class _Result:
    logits: torch.Tensor
    loss: torch.Tensor | None


class _Classifier(nn.Linear):
    def forward(self, features, labels=None, smoothing=0.0):
        logits = super().forward(features)
        if labels is None:
            return _Result(logits, None)
        return _Result(logits, functional.cross_entropy(logits, labels, label_smoothing=smoothing))


def mappings_and_a_loss_by_name():
    model = _Classifier(4, 3)
    batches = [
        {"labels": torch.arange(rows), "features": torch.randn(rows, 4), "smoothing": 0.1}
        for rows in (3, 2)
    ]
    return model, torch.optim.Adam(model.parameters()), batches


@changed
def hook_that_clamps_the_weights(layers, optimizer):
    def clamp(module, inputs):
        module.weight.data.clamp_(-0.2, 0.2)

    layers[0].register_forward_pre_hook(clamp)


@changed
def weight_norm_by_a_hook(layers, optimizer):
    nn.utils.weight_norm(layers[0])


@changed
def weights_side_by_side_in_one_storage(layers, optimizer):
    layers[0].weight.data, layers[2].weight.data = torch.randn(8, 4).chunk(2)


@around
def arithmetic(module, x):
    x = torch.where(x > 0, x, 0.1 * x).clone()
    x *= 1.1
    x[:, 0] = 1 - x[:, 1] / 3
    with torch.autocast("cpu", torch.bfloat16):
        x = x @ torch.eye(4) * x.shape[0] ** -0.5
    first, second = x.float().chunk(2, dim=1)
    return torch.cat([second, first.clamp(max=float("inf"))], 1)[:, torch.tensor([1, 0, 3, 2])]


@around
def arithmetic_on_sizes(module, x):
    rows, columns = x.shape
    assert isinstance(rows, int), f"The shape is {x.shape}."
    x = x * (rows & 7) + (-rows // 3 % 5) + math.ceil(rows / 2) + x.numel() / numpy.sqrt(columns)
    x = (
        x
        + torch.tensor(rows)
        + numpy.prod(x.shape[1:])
        + functional.one_hot(x.argmax(0), rows + 4).sum()
    )
    return x.reshape(len(x), -1) + torch.linspace(0, 1, rows)[:, None]


@around
def indexing(module, x):
    rows, y = x.size(0), x.new_zeros(x.size(0) + 1, 2, 4)
    y[1:, 0], y[0], y[..., -1, :2] = x, 0.5, x[None, -1:, None, 2:][0]
    y[y > 1], y[[0], :, [1]], y[0, 0, 0] = -1, x[0, :2], rows
    y[True, :1] += y[x[0].argmax() % 2, None][:, :: -1 + 2]
    return y[:rows, 0] + y[numpy.array([0]), 1] + x[x[:, 0] > 0].sum(0) + x[:, [[0], [1]]].sum()


@around
def branch_on_a_size(module, x):
    return x * 2 if x.shape[0] > 3 else x


@around
def branch_on_chance(module, x):
    return x * 2 if torch.rand(()) < 0.3 else x


@around
def layer_drop_with_probability_zero(module, x):
    return x if torch.rand(()) < 0.0 else x * 2


@around
def first_call_noted_in_a_buffer(module, x):
    if not module.mean.any():
        module.mean.copy_(x.detach().mean(0))
    return x - module.mean


@around
def value_taken_with_item(module, x):
    module.kept = x.abs().max().item()
    return x / module.kept + sum(x[0].tolist())


@around
def cache_by_size(module, x):
    if module.calls != len(x):
        module.calls, module.kept = len(x), torch.arange(len(x))[:, None].type_as(x).cos()
    return x * module.kept


@functools.cache
def _ramp(columns):
    return torch.arange(columns)


@around
def cache_in_a_function(module, x):
    return x + _ramp(x.size(1))


@around
def activations_kept_for_a_plot(module, x):
    module.kept = [x.detach()]
    return x


@around
def buffer_assigned_anew(module, x):
    y = x * module.mean
    module.mean = 0.9 * module.mean + 0.1 * x.detach().float().mean(0)
    return y + module.mean


@around
def clamp_on_data(module, x):
    module.weight.data = module.weight.data.clamp(-0.5, 0.5)
    x.data.clamp_(-1, 1)
    return x * module.weight


@around
def contiguous_for_some_sizes(module, x):
    return x[:1, :2].t().contiguous().view(-1).sum() + x.t().contiguous().view(-1, 4)


@around
def unused_dropout(module, x):
    functional.dropout(x)
    return functional.dropout(x, training=module.training)


@around
def signs_of_zero(module, x):
    return x * torch.copysign(x, x.abs() * 0.0) + torch.copysign(x, x.abs() * -0.0)


@around
def bits_of_a_float(module, x):
    return x + (x.detach().float().view(torch.int32) & 1)


@around
def subnormal_constant(module, x):
    return (x.double() * 1e-320 * 1e300 * 1e20).float()


@around
def ctc_loss(module, x):
    lengths = torch.full((1,), len(x))
    loss = nn.CTCLoss()(
        x.log_softmax(1)[:, None], torch.ones(1, 1).long(), lengths, lengths * 0 + 1
    )
    return x * loss


@around
def gaussian_loss(module, x):
    return nn.GaussianNLLLoss(reduction="none")(x, torch.ones_like(x), x.exp())


@around
def weighted_binary_loss(module, x):
    return nn.BCELoss(torch.arange(4.0), reduction="none")(x.sigmoid(), torch.ones_like(x))


@around
def checkpoints(module, x):
    def block(x):
        return functional.dropout(x * module.weight).sin()

    return checkpoint(block, checkpoint(block, x, use_reentrant=True), use_reentrant=False)


@around
def squeezed_rows(module, x):
    sums = x.sum(1, keepdim=True).squeeze()
    return x * (sums if sums.dim() == 0 else sums[:, None])


def _places(x):
    return torch.arange(x.size(0)).flip(0)


def scripted_indices():
    scripted = torch.jit.script(_places)
    return around(lambda module, x: x[scripted(x)])()


def queue_with_a_pointer():
    def push(module, x):
        if module.training:
            module.mean[module.pointer.item()] = x.detach().mean()
            module.pointer.copy_((module.pointer + 1) % 4)
        return x + module.mean

    model, *rest = around(push)()
    model.body[1].register_buffer("pointer", torch.tensor(0))
    return model, *rest
