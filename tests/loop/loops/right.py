"""Right loops that a careless check would fail."""

import copy
import random
import warnings

import numpy
import torch
from torch import nn
from torch.amp import GradScaler
from torch.nn.functional import mse_loss
from torch.utils.checkpoint import checkpoint
from torch.utils.data import DataLoader, TensorDataset

import python_ref
from tests.loop.loops.parts import backward, batches, half, loss_of, network, setup, step, train

_SCALER_OF_THE_MODULE = GradScaler("cpu")


def fused():
    return train(*setup(kind=torch.optim.AdamW, fused=True))


def foreach_with_groups_and_a_frozen_layer():
    model = network(nn.Linear(8, 8).requires_grad_(False))
    groups = [{"params": model[:2].parameters()}, {"params": model[2:].parameters(), "lr": 0.02}]
    optimizer = torch.optim.SGD(groups, 0.01, momentum=0.9, weight_decay=0.1, foreach=True)
    train(model, optimizer, GradScaler("cpu"))


def batch_norm_dropout_and_shuffling_with_no_seed():
    x = torch.tensor(numpy.random.rand(40, 4), dtype=torch.float32) * random.random()
    loader = DataLoader(TensorDataset(x, x[:, :1]), batch_size=8, shuffle=True)
    return train(*setup(nn.BatchNorm1d(8), nn.Dropout()), loader)


def dropout_with_a_seed():
    torch.manual_seed(7)
    return train(*setup(nn.Dropout()))


def warm_up_from_zero_with_a_scheduler_that_waits():
    model, optimizer, scaler = setup()
    scheduler = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda done: max(done - 1, 0))
    for batch in batches():
        before = scaler.get_scale()
        train(model, optimizer, scaler, [batch])
        if scaler.get_scale() == before:
            scheduler.step()


def scheduler_that_moves_in_a_skipped_step_too():
    parts = setup()
    scheduler = torch.optim.lr_scheduler.ExponentialLR(parts[1], 0.9)
    for batch in batches():
        train(*parts, [batch])
        scheduler.step()


def average_that_is_swapped_in_to_evaluate():
    model, optimizer, scaler = setup()
    average = torch.optim.swa_utils.AveragedModel(model)
    for batch in batches():
        before = scaler.get_scale()
        train(model, optimizer, scaler, [batch])
        if scaler.get_scale() >= before:
            average.update_parameters(model)
        kept = copy.deepcopy(model.state_dict())
        model.load_state_dict(average.module.state_dict())
        with torch.no_grad():
            loss_of(model, batch)
        model.load_state_dict(kept)
    return model, average


def old_aliases():
    model, optimizer, _ = setup()
    with warnings.catch_warnings(action="ignore"):
        scaler = torch.cpu.amp.GradScaler()
        for x, y in batches():
            optimizer.zero_grad()
            with torch.cpu.amp.autocast(dtype=torch.float16), torch.cuda.amp.autocast():
                loss = mse_loss(model(x), y)
            scaler.scale(loss).backward()
            step(optimizer, scaler)


def scaler_made_at_import():
    train(*setup()[:2], _SCALER_OF_THE_MODULE)


def subclass_with_a_ceiling_that_is_no_power_of_two():
    class Capped(GradScaler):
        def update(self):
            super().update()
            super().update(min(self.get_scale(), 1000.0))

    train(*setup()[:2], Capped("cpu"))


def reference_with_guards():
    model, optimizer, _ = setup()
    scaler = python_ref.GradScaler("cpu", 128.0, hysteresis=2, min_scale=128.0)
    for x, y in batches():
        optimizer.zero_grad()
        with python_ref.autocast("cpu", torch.float16):
            loss = mse_loss(model(x), y)
        scaler.scale(loss).backward()
        step(optimizer, scaler)


def early_overflows_and_quick_growth():
    train(*setup()[:2], GradScaler("cpu", 2.0**20, 1.5, 0.3, growth_interval=1), batches(10))


def batch_of_nan():
    data = list(batches())
    data[1][0].fill_(torch.nan)
    return train(*setup(), data)


def _adversaries(first_scaler, second_scaler):
    (critic, critic_optimizer, _), generator = setup(), nn.Linear(4, 4)
    generator_optimizer = torch.optim.Adam(generator.parameters())
    for x, y in batches():
        with half():
            fake = generator(x)
        backward(critic, critic_optimizer, first_scaler, (fake.detach(), y))
        first_scaler.step(critic_optimizer)
        if first_scaler is not second_scaler:
            first_scaler.update()
        backward(critic, generator_optimizer, second_scaler, (fake, -y))
        step(generator_optimizer, second_scaler)


def adversaries_with_one_scaler():
    _adversaries(scaler := GradScaler("cpu"), scaler)


def adversaries_with_a_scaler_each():
    _adversaries(GradScaler("cpu"), GradScaler("cpu"))


def second_optimizer_in_float32():
    (model, optimizer, scaler), (probe, probe_optimizer, _) = setup(), setup()
    for number, (x, y) in enumerate(batches(10)):
        scaler.scale(loss_of(model, (x, y))).backward()
        probe_optimizer.zero_grad()
        mse_loss(probe(x), y).backward()
        probe_optimizer.step()
        if number % 2:
            step(optimizer, scaler)
            optimizer.zero_grad()


def skipping_by_hand():
    model, optimizer, scaler = setup()
    for batch in batches():
        backward(model, optimizer, scaler, batch)
        scaler.unscale_(optimizer)
        if nn.utils.clip_grad_norm_(model.parameters(), 1).isfinite():
            optimizer.step()
        scaler.update()


def folds_with_a_model_and_a_scaler_each():
    for _ in range(2):
        train(*setup(nn.LayerNorm(8)), batches(4))


def new_scaler_with_the_old_state():
    model, optimizer, scaler = setup()
    for _ in range(3):
        state, scaler = scaler.state_dict(), GradScaler("cpu")
        scaler.load_state_dict(state)
        train(model, optimizer, scaler, batches(2))


def going_back_to_a_checkpoint():
    train(*(parts := setup()), batches(1))
    saved = copy.deepcopy([part.state_dict() for part in parts])
    train(*parts, batches(3))
    for part, state in zip(parts, copy.deepcopy(saved), strict=True):
        part.load_state_dict(state)
    train(*parts, batches(2))


def pruning_after_each_epoch():
    model, optimizer, scaler = setup()
    for epoch in range(3):
        train(model, optimizer, scaler, batches(2))
        model[0].weight.data[epoch] = 0


def sparse_embedding_that_forward_renormalises():
    model = nn.Embedding(30, 4, max_norm=1, sparse=True)
    data = ((torch.randint(30, (8,)), x) for x, _ in batches())
    train(model, torch.optim.SparseAdam(model.parameters()), GradScaler("cpu"), data)


def float16_data_and_casts_by_hand():
    layer = nn.Identity()
    layer.forward = lambda x: x.half() * 1e-3
    return train(*setup(layer), _halves())


def _halves():
    return [(torch.from_numpy(x.numpy().astype("float16")), y) for x, y in batches()]


def activation_checkpoints():
    model, optimizer, scaler = setup()
    train(lambda x: checkpoint(model, x, use_reentrant=False), optimizer, scaler)


def compiled():
    model, optimizer, scaler = setup()
    return train(torch.compile(model), optimizer, scaler)


def scripted():
    model, optimizer, scaler = setup()
    with warnings.catch_warnings(action="ignore"):
        return train(torch.jit.script(model), optimizer, scaler)


def attack_whose_gradients_are_thrown_away():
    model, optimizer, scaler = setup()
    for x, y in batches():
        backward(model, optimizer, scaler, (x.requires_grad_(), y))
        train(model, optimizer, scaler, [(x.detach() + 0.1 * (x.grad > 0), y)])


def mask_of_minus_infinity():
    model, optimizer, scaler = setup()
    model.register_buffer("mask", torch.full((2, 2), -torch.inf).triu(1))
    return train(model, optimizer, scaler)


def whole_loop_in_a_region_with_no_cache():
    with half(cache_enabled=False):
        train(*setup())


def whole_loop_in_a_region_whose_cache_is_cleared():
    parts = setup()
    with half():
        for batch in batches():
            torch.clear_autocast_cache()
            train(*parts, [batch])


def _constrained(constrain):
    model, optimizer, scaler = setup(nn.Linear(8, 64), nn.Linear(64, 8))
    for batch in batches():
        train(model, optimizer, scaler, [batch])
        for layer in model[:3]:
            layer.weight.data.copy_(constrain(layer.weight.data))


def weights_that_are_normalised_after_each_step():
    _constrained(nn.functional.normalize)


def weights_whose_norm_is_capped_after_each_step():
    _constrained(lambda weight: weight.renorm(2, 0, 0.5))


def statistics_of_the_gradients():
    (model, optimizer, _), scaler = setup(), GradScaler("cpu", 2.0**17)
    model.register_buffer("typical_norm", torch.ones(()))
    model.last_norm = nn.Parameter(torch.ones(()), requires_grad=False)
    optimizer.add_param_group({"params": [model.last_norm]})
    for number, batch in enumerate(batches(8)):
        backward(model, optimizer, scaler, batch)
        model.last_norm.copy_(model[0].weight.grad.norm())
        scaler.unscale_(optimizer)
        model.typical_norm.lerp_(model[0].weight.grad.norm(), 0.1)
        if state := optimizer.state.get(model[0].weight):
            state["batches"] = number
        step(optimizer, scaler)
    return model


def bfloat16_with_no_scaler():
    model, optimizer, _ = setup()
    for x, y in batches():
        optimizer.zero_grad()
        with torch.autocast("cpu", torch.bfloat16):
            loss = mse_loss(model(x), y)
        loss.backward()
        optimizer.step()


def warm_up_in_float32():
    model, optimizer, scaler = setup()
    for x, y in batches(2):
        optimizer.zero_grad()
        mse_loss(model(x), y).backward()
        optimizer.step()
    train(model, optimizer, scaler)


def guard_that_drops_a_batch_before_backward():
    model, optimizer, scaler = setup()
    for batch in batches():
        optimizer.zero_grad()
        if (loss := loss_of(model, batch)).isfinite():
            scaler.scale(loss).backward()
            step(optimizer, scaler)


def seeds_from_entropy():
    random.seed()
    torch.seed()
    factor = random.random() + random.Random().random() + numpy.random.default_rng().random()
    train(*setup(), [(x * factor, y) for x, y in batches()])


def skipped_step_that_is_taken_again_in_float32():
    model, optimizer, scaler = setup()
    for x, y in batches():
        before = scaler.get_scale()
        train(model, optimizer, scaler, [(x, y)])
        if scaler.get_scale() < before:
            optimizer.zero_grad()
            mse_loss(model(x), y).backward()
            optimizer.step()


def weights_and_data_that_are_made_in_bfloat16():
    model = nn.Linear(4, 1, dtype=torch.bfloat16)
    optimizer = torch.optim.Adam(model.parameters(), 0.05)
    for x in torch.randn(6, 8, 4, dtype=torch.bfloat16):
        optimizer.zero_grad()
        model(x.cuda()).float().square().mean().backward()
        optimizer.step()


def layer_that_computes_in_a_float16_tensor():
    model, optimizer, scaler = setup()
    factor = torch.full((8, 8), 0.5, dtype=torch.float16)
    model[1].forward = lambda x: torch.zeros_like(factor).copy_(x) * factor
    train(model, optimizer, scaler)


def sharpness_aware_with_an_update_after_each_pass():
    model, optimizer, scaler = setup()
    for batch in batches():
        backward(model, optimizer, scaler, batch)
        scaler.unscale_(optimizer)
        move = (0.05 * model[0].weight.grad).nan_to_num(0, 0, 0)
        model[0].weight.data += move
        scaler.update()
        backward(model, optimizer, scaler, batch)
        model[0].weight.data -= move
        step(optimizer, scaler)
