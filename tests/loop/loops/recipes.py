"""One loop for each recipe of torch's AMP examples, and of its AMP tutorial."""

import io

import torch
import torch.distributed as distributed
from torch.nn.functional import mse_loss

from tests.loop.loops.parts import backward, batches, half, loss_of, setup, step, train


def typical():
    return train(*setup())


def clipping():
    model, optimizer, scaler = setup()
    for batch in batches():
        backward(model, optimizer, scaler, batch)
        scaler.unscale_(optimizer)
        torch.nn.utils.clip_grad_norm_(model.parameters(), 0.1)
        step(optimizer, scaler)
    return model


def accumulation():
    model, optimizer, scaler = setup()
    for number, batch in enumerate(batches(14), 1):
        scaler.scale(loss_of(model, batch) / 3).backward()
        if number % 3 == 0:
            step(optimizer, scaler)
            optimizer.zero_grad()
    return model


def gradient_penalty():
    model, optimizer, scaler = setup()
    for batch in batches():
        optimizer.zero_grad()
        loss = loss_of(model, batch)
        scaled = torch.autograd.grad(scaler.scale(loss), model.parameters(), create_graph=True)
        gradients = [gradient * (1 / scaler.get_scale()) for gradient in scaled]
        with half():
            loss = loss + sum(gradient.square().sum() for gradient in gradients).sqrt()
        scaler.scale(loss).backward()
        step(optimizer, scaler)
    return model


def several_models_losses_and_optimizers():
    (left, left_optimizer, scaler), (right, right_optimizer, _) = setup(), setup()
    for x, y in batches():
        left_optimizer.zero_grad()
        right_optimizer.zero_grad()
        with half():
            a, b = left(x), right(x)
            losses = mse_loss(a + b, y), mse_loss(a - b, -y)
        scaler.scale(losses[0]).backward(retain_graph=True)
        scaler.scale(losses[1]).backward()
        scaler.unscale_(left_optimizer)
        scaler.step(left_optimizer)
        step(right_optimizer, scaler)
    return left, right


def data_parallel():
    model, optimizer, scaler = setup()
    return train(torch.nn.DataParallel(model), optimizer, scaler)


def distributed_data_parallel():
    distributed.init_process_group("gloo", store=distributed.HashStore(), rank=0, world_size=1)
    try:
        model, optimizer, scaler = setup()
        return train(torch.nn.parallel.DistributedDataParallel(model), optimizer, scaler)
    finally:
        distributed.destroy_process_group()


def _with_custom_function(**options):
    class Gram(torch.autograd.Function):
        @staticmethod
        @torch.amp.custom_fwd(device_type="cpu", **options)
        def forward(context, x):
            context.save_for_backward(x)
            return x @ x.T

        @staticmethod
        @torch.amp.custom_bwd(device_type="cpu")
        def backward(context, gradient):
            return (gradient + gradient.T) @ context.saved_tensors[0]

    layer = torch.nn.Identity()
    layer.forward = Gram.apply
    return train(*setup(layer))


def custom_function():
    return _with_custom_function()


def custom_function_that_needs_float32():
    return _with_custom_function(cast_inputs=torch.float32)


def part_in_float32():
    model, optimizer, scaler = setup()
    for x, y in batches():
        optimizer.zero_grad()
        with half():
            hidden = model[:-1](x)
            with half(enabled=False):
                loss = mse_loss(model[-1](hidden.float()), y)
        scaler.scale(loss).backward()
        step(optimizer, scaler)
    return model


def autocast_as_a_decorator():
    model, optimizer, scaler = setup()
    model.forward = half()(model.forward)
    for x, y in batches():
        optimizer.zero_grad()
        scaler.scale(mse_loss(model(x).float(), y)).backward()
        step(optimizer, scaler)
    return model


def saving_and_resuming():
    first, file = setup(), io.BytesIO()
    train(*first)
    torch.save([part.state_dict() for part in first], file)
    file.seek(0)
    for part, state in zip(second := setup(), torch.load(file), strict=True):
        part.load_state_dict(state)
    return train(*second)
