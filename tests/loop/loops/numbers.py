"""Loops whose numbers go wrong, and right ones that come close. The line to blame has a mark."""

import math
import sys

import torch
from torch import nn
from torch.amp import GradScaler
from torch.nn.functional import mse_loss, normalize
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode

from tests.loop.loops.parts import batches, half, loss_of, network, setup, step, train


class Layer(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x):
        return self.function(x)


def through(function, steps=4):
    return train(*setup(Layer(function)), batches(steps))


def padded(x):
    """Its first row is 0."""
    return x * torch.arange(len(x)).clamp(max=1).unsqueeze(1)


def product(x):
    scores = (x * 300) @ (x * 300).T  # blamed
    return scores.softmax(-1) @ x


def squares(x):
    large = x * 300
    lengths = (large * large).sum(1, keepdim=True)  # blamed
    return x * lengths / lengths


def exponential(x):
    weights = (x + 12).exp()  # blamed
    return weights / weights.sum(1, keepdim=True)


def hidden_scores(x):
    return ((x * 0 + 50) @ (x * 0 + 50).T).softmax(-1) @ x


def cast(x):
    large = x.float() * 3e5
    return large @ torch.eye(8) / 3e5  # blamed


def mask_by_product(x):
    hidden = 1 - padded(torch.ones_like(x))
    mask = hidden * -1e9  # blamed
    return (x + mask).softmax(-1) + x


def mask_by_cast(x):
    mask = (1 - padded(torch.ones(8, 8))) * torch.finfo(torch.float32).min
    mask = mask.to(x.dtype)  # blamed
    return (x + mask).softmax(-1) + x


def eps_that_is_added(x):
    x = padded(x)
    lengths = x.abs().amax(1, keepdim=True) + 1e-8  # blamed
    return x / lengths


def logarithm_of_an_underflow(x):
    small = (x - 20).sigmoid()  # blamed
    return (small.log() + 20) * x.detach().relu()


def logarithm_of_zero(x):
    nearly_one = (x + 10).sigmoid()
    return (1 - nearly_one).log() + 10  # blamed


def inside_a_checkpoint(x):
    return checkpoint(product, x, use_reentrant=True)


def after_harmless_infinities(x):
    return product(causal_mask(lowest_mask(absorbed_overflow(x))))


def backward_product(x):
    tiny = x / 3e4 / 3e4
    tiny = tiny * 3e4  # blamed
    return tiny * 3e4 + x


def root_of_a_lost_eps(x):
    spread = padded(x).square() + 1e-8  # blamed
    return spread.sqrt()


def causal_mask(x):
    return (x @ x.T + torch.full((8, 8), -math.inf, dtype=x.dtype).triu(1)).softmax(-1) @ x


def lowest_mask(x):
    mask = torch.zeros_like(x).masked_fill(torch.eye(8) > 0, torch.finfo(x.dtype).min)
    return ((x - 40 + mask) / 2).softmax(-1) + x


def large_mask(x):
    return (x + torch.eye(8, dtype=x.dtype) * -1e9 + torch.eye(8).flip(0) * -1e4).softmax(-1) + x


def absorbed_overflow(x):
    return (x.detach().abs() * 6e4 * 6e4).tanh() * x


def harmless_eps(x):
    return x / (x.abs().amax(1, keepdim=True) + 1e-8) + (x.relu() + 1e-8)


class Custom(torch.autograd.Function):
    @staticmethod
    def forward(context, x):
        return x.clone()

    @staticmethod
    def backward(context, gradient):
        return gradient


def unusual_operators(x):
    with FlopCounterMode(display=False), torch.inference_mode():
        x.detach().relu()
    x = torch.vmap(nn.Linear(8, 8).requires_grad_(False))(Custom.apply(x)).clone()
    x[:2].mul_(0.5)
    x = x + torch.sparse.mm(torch.eye(8).to_sparse(), x.detach().float()).to(x.dtype)
    x = x + torch.fft.rfft(x.float()).abs().mean().to(x.dtype) + x[:0].sum()
    x = x + torch.zeros(3).max(0).values + torch.empty(8).uniform_().half()
    return nn.functional.scaled_dot_product_attention(*[x[None, None]] * 3, is_causal=True)[0, 0]


def with_padding_in_every_second_batch(eps):
    def to_unit_length(x):
        return normalize(x, eps=eps)  # blamed

    model = nn.Sequential(nn.Linear(4, 8, bias=False), Layer(to_unit_length), nn.Linear(8, 1))
    data = [(padded(x) if n % 2 else x, y) for n, (x, y) in enumerate(batches(6))]
    train(model, torch.optim.Adam(model.parameters()), GradScaler("cpu", 1.0), data)


def with_a_scaler(steps, *options, **more):
    train(*setup()[:2], GradScaler("cpu", *options, **more), batches(steps))


def on_a_gpu(function):
    model, scaler = network(Layer(function)).cuda(), GradScaler(init_scale=16.0)
    optimizer = torch.optim.Adam(model.parameters())
    for x, y in batches(4):
        optimizer.zero_grad()
        with torch.autocast("cuda"):
            loss = mse_loss(model(x.cuda()), y.cuda())
        scaler.scale(loss).backward()
        step(optimizer, scaler)


def guarded(react, function=product, count=6):
    """Its third batch goes through the function."""
    model, optimizer, scaler = setup(layer := Layer(None))
    for number, batch in enumerate(batches(count), 1):
        layer.function = function if number == 3 or count > 6 else torch.relu
        optimizer.zero_grad()
        loss = loss_of(model, batch)
        if not math.isfinite(loss.item()) and (loss := react(model, loss)) is None:
            continue
        scaler.scale(loss).backward()
        step(optimizer, scaler)


REACTIONS = {
    "none": lambda model, loss: loss,
    "continue": lambda model, loss: None,
    "exit": lambda model, loss: sys.exit(1),
    "zero": lambda model, loss: 0 * sum(weight.sum() for weight in model.parameters()),
    "constant": lambda model, loss: torch.tensor(0.0, requires_grad=True),
    "nan_to_num": lambda model, loss: loss.nan_to_num(),
}


def with_a_pass_without_gradients(steps, *, clears=False, norm=True):
    model, optimizer, scaler = setup(*[nn.LayerNorm(8)] * norm)
    for number, (x, y) in enumerate(batches(4), 1):
        optimizer.zero_grad()
        with half():
            if number in steps:
                with torch.no_grad():
                    y = y + model(x)  # blamed
            if clears:
                torch.clear_autocast_cache()
            loss = mse_loss(model(x), y)
        scaler.scale(loss).backward()
        step(optimizer, scaler)


def with_such_a_pass_and_no_modules():
    weight, bias = nn.Parameter(torch.randn(4, 1)), nn.Parameter(torch.zeros(1))
    optimizer, scaler = torch.optim.Adam([weight, bias]), GradScaler("cpu", 16.0)
    for x, y in batches(4):
        optimizer.zero_grad()
        with half():
            with torch.no_grad():
                y = y + x @ weight  # blamed
            loss = mse_loss(x @ weight + bias, y)
        scaler.scale(loss).backward()
        step(optimizer, scaler)


def with_a_second_path_to_the_loss(way):
    """The weight is outside modules and has a penalty, and only steps 3 and 4 have such a pass."""
    model, optimizer, scaler = setup()
    optimizer.add_param_group({"params": [weight := nn.Parameter(torch.eye(4))]})
    for number, (x, y) in enumerate(batches(4), 1):
        optimizer.zero_grad()
        with half(cache_enabled=way != "uncached"):
            with torch.no_grad():
                anchor = weight.half()
            if number > 2 and way != "copy":
                with torch.no_grad():
                    x = x + x @ weight  # blamed
            hidden = x @ weight + x @ anchor
            loss = weight.square().mean() + mse_loss(model(x if way == "unused" else hidden), y)
        scaler.scale(loss).backward()
        step(optimizer, scaler)


def with_tied_weights(caches):
    model = nn.Sequential(nn.Embedding(9, 4), nn.Linear(4, 9, bias=False))
    model[1].weight = model[0].weight
    optimizer, scaler = torch.optim.Adam(model.parameters()), GradScaler("cpu", 16.0)
    for tokens in torch.randint(9, (4, 8)):
        optimizer.zero_grad()
        with half(cache_enabled=caches):
            with torch.no_grad():
                guess = model(tokens).argmax(-1)  # blamed
            loss = nn.functional.cross_entropy(model(guess), tokens.roll(1))
        scaler.scale(loss).backward()
        step(optimizer, scaler)


def covering_up_every_second_loss(cover, accumulated, eps):
    model, optimizer, scaler = setup()
    for number, (x, y) in enumerate(batches(8), 1):
        with half():
            output = padded(model(x)) if number % 2 else model(x)
            length = output.square() + eps  # blamed
            loss = mse_loss(output / length, y) / 100
        scaler.scale(cover(model, loss) if loss.isnan() else loss).backward()
        if number % accumulated == 0:
            step(optimizer, scaler)
            optimizer.zero_grad()


def evaluating(function, *, steps_after=0, mode=torch.no_grad, factor=1):
    model, optimizer, scaler = parts = setup(layer := Layer(torch.relu))
    train(*parts, batches(3))
    layer.function = function
    with mode():
        loss_of(model.eval(), (torch.randn(8, 4) * factor, torch.zeros(8, 1)))
    layer.function = torch.relu
    train(model.train(), optimizer, scaler, batches(steps_after))


def with_experts_that_are_routed_otherwise():
    experts, turns = nn.ModuleList(nn.Linear(8, 8) for _ in range(2)), iter([0, 1e-4, 1, 1])

    def route(x):
        nearly_tied = torch.tensor([1, 1 + next(turns)]).to(x.dtype)
        return experts[nearly_tied.argmax()](x)

    (layer := Layer(route)).experts = experts
    train(*setup(layer), batches(4))


def with_a_layer_that_only_float32_reaches():
    extra = nn.Linear(8, 8)
    (layer := Layer(lambda x: extra(x) if x.dtype == torch.float32 else x)).extra = extra
    train(*setup(layer), batches(4))


def with_small_gradients(factor, scale):
    def shrink(x):
        wide = x.float()  # blamed
        return wide * factor

    model = nn.Sequential(nn.Linear(4, 8), Layer(shrink), nn.Linear(8, 1))
    scaler = GradScaler("cpu", scale, growth_interval=10**6)
    train(model, torch.optim.Adam(model.parameters()), scaler, batches(4))


def with_sgd_in_bfloat16(rate, gain):
    """A gain of 0 closes the branch in front of it, as in a residual block."""
    model = nn.Sequential(nn.Linear(64, 64), nn.LayerNorm(64), nn.Linear(64, 1)).bfloat16()
    nn.init.constant_(model[1].weight, gain)
    optimizer = torch.optim.SGD(model.parameters(), rate, momentum=0.9)
    for x in torch.randn(6, 64, 64).bfloat16():
        optimizer.zero_grad()
        mse_loss(model(x), x[:, :1]).backward()
        optimizer.step()  # blamed


def with_weights_in(dtype, rate, schedule=lambda done: 1, kind=torch.optim.Adam):
    model = network().to(dtype)
    optimizer = kind(model.parameters(), rate)
    scheduler = torch.optim.lr_scheduler.LambdaLR(optimizer, schedule)
    for x, y in batches(4):
        optimizer.zero_grad()
        mse_loss(model(padded(x.T).T.to(dtype)), y.to(dtype)).backward()
        optimizer.step()  # blamed
        scheduler.step()
