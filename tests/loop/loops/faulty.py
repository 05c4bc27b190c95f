"""Wrong loops. A comment marks the line that the report must name for that cause."""

import torch
from torch import nn
from torch.amp import GradScaler
from torch.nn.utils import clip_grad_norm_, clip_grad_value_
from torch.utils.checkpoint import checkpoint

import python_ref
from tests.loop.loops.parts import backward, batches, half, loss_of, setup, step, train


def _fails(*causes):
    def mark(loop):
        loop.causes = list(causes)
        return loop

    return mark


@_fails("scaled-gradients-are-changed")
def clips_scaled_gradients():
    model, optimizer, scaler = setup()
    for batch in batches():
        backward(model, optimizer, scaler, batch)
        clip_grad_norm_(model.parameters(), 100)  # scaled-gradients-are-changed
        step(optimizer, scaler)


@_fails("scaled-gradients-are-changed")
def decays_scaled_gradients():
    model, optimizer, scaler = setup(fused=True)
    for batch in batches():
        backward(model, optimizer, scaler, batch)
        for p in model.parameters():
            p.grad = p.grad + 0.01 * p.data  # scaled-gradients-are-changed
        step(optimizer, scaler)


@_fails("scaled-gradients-are-changed", "overflow-is-hidden")
def clamps_scaled_gradients():
    model, optimizer, scaler = setup()
    for batch in batches():
        backward(model, optimizer, scaler, batch)
        clip_grad_value_(model.parameters(), 1)  # scaled-gradients-are-changed, overflow-is-hidden
        step(optimizer, scaler)


@_fails("scaled-gradients-are-changed")
def unscales_only_one_of_two_optimizers():
    (left, left_optimizer, scaler), (right, right_optimizer, _) = setup(), setup()
    for batch in batches():
        backward(left, left_optimizer, scaler, batch)
        backward(right, right_optimizer, scaler, batch)
        scaler.unscale_(left_optimizer)
        clip_grad_norm_(left.parameters(), 1)
        clip_grad_norm_(right.parameters(), 1)  # scaled-gradients-are-changed
        scaler.step(left_optimizer)
        step(right_optimizer, scaler)


@_fails("gradients-are-unscaled-twice")
def unscales_twice():
    model, optimizer, scaler = setup()
    for batch in batches():
        backward(model, optimizer, scaler, batch)
        scaler.unscale_(optimizer)
        for p in model.parameters():
            p.grad.data.div_(scaler.get_scale())  # gradients-are-unscaled-twice
        step(optimizer, scaler)


def _penalised(inverse_scale):
    model, optimizer, scaler = setup()
    first_scale = scaler.get_scale()
    for batch in batches():
        optimizer.zero_grad()
        loss = loss_of(model, batch)
        (scaled,) = torch.autograd.grad(scaler.scale(loss), model[0].weight, create_graph=True)
        penalty = (scaled * inverse_scale(first_scale)).norm()
        scaler.scale(loss + penalty).backward()  # loss-is-not-scaled-once
        step(optimizer, scaler)


@_fails("loss-is-not-scaled-once")
def penalises_scaled_gradients():
    _penalised(lambda first_scale: 1)


@_fails("scale-is-out-of-date")
def reads_the_scale_only_once():
    _penalised(lambda first_scale: 1 / first_scale)


@_fails("loss-is-not-scaled-once")
def leaves_a_late_loss_unscaled():
    model, optimizer, scaler = setup()
    for number, batch in enumerate(batches(20), 1):
        backward(model, optimizer, scaler, batch)
        if number % 16 == 0:
            model[0].weight.norm().backward()  # loss-is-not-scaled-once
        step(optimizer, scaler)


@_fails("loss-is-not-scaled-once")
def scales_twice():
    model, optimizer, scaler = setup()
    for batch in batches():
        optimizer.zero_grad()
        scaler.scale(scaler.scale(loss_of(model, batch))).backward()  # loss-is-not-scaled-once
        step(optimizer, scaler)


@_fails("loss-is-not-scaled-once")
def unscales_with_another_scaler():
    (model, optimizer, scaler), other = setup(), GradScaler("cpu", 1024.0)
    for batch in batches():
        optimizer.zero_grad()
        loss = loss_of(model, batch)
        scaler.scale(loss)
        other.scale(loss).backward()  # loss-is-not-scaled-once
        step(optimizer, scaler)


@_fails("gradients-are-left-over", "overflow-lingers")
def never_clears_gradients():
    model, optimizer, scaler = setup()
    for batch in batches():
        scaler.scale(loss_of(model, batch)).backward()  # gradients-are-left-over
        step(optimizer, scaler)


@_fails("scale-reaches-the-weights")
def sets_the_rate_by_scaled_gradients():
    model, optimizer, scaler = setup()
    for batch in batches():
        backward(model, optimizer, scaler, batch)
        optimizer.param_groups[0]["lr"] = 0.01 / (1 + model[0].weight.grad.norm().item())
        step(optimizer, scaler)


@_fails("gradients-are-never-unscaled", "step-bypasses-the-scaler")
def steps_on_scaled_gradients():
    model, optimizer, scaler = setup()
    for batch in batches():
        backward(model, optimizer, scaler, batch)
        optimizer.step()  # gradients-are-never-unscaled, step-bypasses-the-scaler


@_fails("step-bypasses-the-scaler")
def steps_directly_after_unscaling():
    model, optimizer, _ = setup()
    scaler = python_ref.GradScaler("cpu")
    for batch in batches():
        backward(model, optimizer, scaler, batch)
        scaler.unscale_(optimizer)
        optimizer.step()  # step-bypasses-the-scaler
        scaler.update()


@_fails("step-bypasses-the-scaler")
def steps_directly_only_at_the_end_of_an_epoch():
    model, optimizer, scaler = setup()
    train(model, optimizer, scaler)
    backward(model, optimizer, scaler, next(batches()))
    scaler.unscale_(optimizer)
    optimizer.step()  # step-bypasses-the-scaler
    scaler.update()


@_fails("step-bypasses-the-scaler")
def skips_by_hand_only_for_nan():
    model, optimizer, scaler = setup()
    for batch in batches():
        backward(model, optimizer, scaler, batch)
        scaler.unscale_(optimizer)
        if not any(p.grad.isnan().any() for p in model.parameters()):
            optimizer.step()  # step-bypasses-the-scaler
        scaler.update()


@_fails("overflow-is-hidden")
def replaces_nan_in_a_hook():
    model, optimizer, scaler = setup(kind=torch.optim.SGD)
    for p in model.parameters():
        p.register_hook(lambda gradient: gradient.nan_to_num(0, 0, 0))
    for batch in batches():
        backward(model, optimizer, scaler, batch)
        scaler.step(optimizer)  # overflow-is-hidden
        scaler.update()


@_fails("overflow-is-hidden")
def goes_on_without_telling_the_scaler():
    model, optimizer, scaler = setup()
    for batch in batches():
        backward(model, optimizer, scaler, batch)
        if all(p.grad.isfinite().all() for p in model.parameters()):
            scaler.step(optimizer)  # overflow-is-hidden
            scaler.update()


def _hiding(is_hidden, batches_in_a_step):
    model, optimizer, scaler = setup()
    for number, batch in enumerate(batches(8), 1):
        scaler.scale(loss_of(model, batch)).backward()
        for p in model.parameters() if is_hidden(number) else ():
            p.grad.nan_to_num_(0, 0, 0)  # overflow-is-hidden
        if number % batches_in_a_step == 0:
            step(optimizer, scaler)
            optimizer.zero_grad()


@_fails("overflow-is-hidden")
def replaces_nan_after_a_warm_up():
    _hiding(lambda number: number > 4, 1)


@_fails("overflow-is-hidden")
def replaces_nan_between_accumulated_batches():
    _hiding(lambda number: number % 2, 2)


@_fails("skipped-step-changes-weights")
def decays_weights_on_a_skip_too():
    model, optimizer, scaler = setup()
    for batch in batches():
        train(model, optimizer, scaler, [batch])
        model[0].weight.data.mul_(0.99)


@_fails("skipped-step-changes-weights")
def counts_a_skip_in_the_optimizer_state():
    model, optimizer, scaler = setup()
    for batch in batches():
        backward(model, optimizer, scaler, batch)
        for state in optimizer.state.values():
            state["step"] += 1
        step(optimizer, scaler)


@_fails("scale-is-pinned")
def pins_the_scale():
    model, optimizer, scaler = setup()
    for batch in batches():
        backward(model, optimizer, scaler, batch)
        scaler.step(optimizer)
        scaler.update(1024.0)  # scale-is-pinned


@_fails("scale-is-pinned")
def pins_the_scale_in_a_subclass():
    class Static(GradScaler):
        def update(self):
            super().update(self.get_scale())

    train(*setup()[:2], Static("cpu"), batches(10))


@_fails("scale-is-pinned")
def takes_away_the_backoff():
    model, optimizer, scaler = setup()
    scaler.set_backoff_factor(1.0)
    train(model, optimizer, scaler)


@_fails("scale-is-pinned")
def sets_the_scale_anew_each_epoch():
    model, optimizer, scaler = setup()
    for _ in range(3):
        train(model, optimizer, scaler, batches(3))
        scaler.update(128.0)  # scale-is-pinned


@_fails("scale-is-pinned")
def loads_the_same_state_each_epoch():
    model, optimizer, scaler = setup()
    state = scaler.state_dict()
    for _ in range(3):
        scaler.load_state_dict(state)
        train(model, optimizer, scaler, batches(3))


@_fails("scaler-is-made-anew")
def makes_a_scaler_each_step():
    model, optimizer, _ = setup()
    for batch in batches():
        train(model, optimizer, GradScaler("cpu"), [batch])  # scaler-is-made-anew


@_fails("scaler-is-made-anew")
def makes_a_scaler_each_long_epoch():
    model, optimizer, _ = setup(kind=torch.optim.SGD)
    for count in (110, 2):
        train(model, optimizer, GradScaler("cpu", 128.0), batches(count))  # scaler-is-made-anew


@_fails("scaler-is-made-anew")
def resumes_without_the_scaler():
    old = train(*setup())
    model, optimizer, scaler = setup()
    model.load_state_dict(old.state_dict())
    train(model, optimizer, scaler)


@_fails("scaler-is-made-anew")
def gives_each_new_scaler_the_first_state():
    model, optimizer, scaler = setup()
    state = scaler.state_dict()
    for _ in range(2):
        (scaler := GradScaler("cpu")).load_state_dict(state)  # scaler-is-made-anew
        train(model, optimizer, scaler, batches(3))


@_fails("overflow-lingers")
def clears_gradients_by_multiplying():
    model, optimizer, scaler = setup()
    for batch in batches():
        scaler.scale(loss_of(model, batch)).backward()
        step(optimizer, scaler)
        for p in model.parameters():
            p.grad *= 0


@_fails("overflow-lingers")
def keeps_a_running_norm():
    (model, optimizer, scaler), typical = setup(), 1.0
    for batch in batches():
        backward(model, optimizer, scaler, batch)
        scaler.unscale_(optimizer)
        typical = 0.9 * typical + 0.1 * clip_grad_norm_(model.parameters(), typical).item()
        step(optimizer, scaler)


def _in_a_region(region):
    model, optimizer, scaler = setup()
    with region:
        for batch in batches():
            backward(model, optimizer, scaler, batch)
            scaler.step(optimizer)  # step-in-a-caching-region
            scaler.update()


@_fails("step-in-a-caching-region")
def trains_inside_a_region():
    _in_a_region(half())


@_fails("step-in-a-caching-region")
def trains_inside_a_disabled_region():
    _in_a_region(python_ref.autocast("cpu", enabled=False))


@_fails("buffer-is-not-finite", "loss-is-not-finite")
def overflows_in_front_of_batch_norm():
    data = list(batches())
    data[2][0].mul_(1e6)
    return train(*setup(nn.BatchNorm1d(8)), data)


@_fails("step-in-a-caching-region")
def takes_its_last_step_inside_a_region():
    model, optimizer, scaler = setup()
    train(model, optimizer, scaler)
    with half():
        backward(model, optimizer, scaler, next(batches()))
        scaler.step(optimizer)  # step-in-a-caching-region
        scaler.update()


@_fails("update-comes-too-early")
def updates_after_each_of_two_optimizers():
    (left, left_optimizer, scaler), (right, right_optimizer, _) = setup(), setup()
    for batch in batches():
        left.zero_grad()
        right.zero_grad()
        scaler.scale(loss_of(left, batch) + loss_of(right, batch)).backward()
        for optimizer in (left_optimizer, right_optimizer):
            scaler.step(optimizer)
            scaler.update()  # update-comes-too-early


def _guarded(is_bad):
    model, optimizer, scaler = setup()
    for batch in batches():
        optimizer.zero_grad()
        scaler.scale(loss := loss_of(model, batch)).backward()
        scaler.unscale_(optimizer)  # update-is-skipped
        if not is_bad(loss, clip_grad_norm_(model.parameters(), 1)):
            step(optimizer, scaler)


@_fails("update-is-skipped")
def skips_update_too_for_a_bad_norm():
    _guarded(lambda loss, norm: not norm.isfinite())


@_fails("update-is-skipped")
def skips_update_too_for_a_bad_loss():
    _guarded(lambda loss, norm: loss.isnan())


@_fails("scaled-gradients-are-changed")
def clips_scaled_gradients_from_step_101_on():
    model, optimizer, scaler = setup(kind=torch.optim.SGD)
    for number, batch in enumerate(batches(102), 1):
        backward(model, optimizer, scaler, batch)
        if number > 100:
            clip_grad_norm_(model.parameters(), 100)  # scaled-gradients-are-changed
        step(optimizer, scaler)


@_fails("overflow-is-hidden")
def replaces_nan_in_one_layer():
    model, optimizer, scaler = setup()
    for batch in batches():
        backward(model, optimizer, scaler, batch)
        model[0].weight.grad.nan_to_num_(0, 0, 0)  # overflow-is-hidden
        step(optimizer, scaler)


@_fails("overflow-is-hidden")
def replaces_nan_inside_a_reentrant_checkpoint():
    model, optimizer, scaler = setup()

    def front(x):
        if (hidden := model[0](x)).requires_grad:
            hidden.register_hook(lambda gradient: gradient.nan_to_num(0, 0, 0))
        return model[1](hidden)

    def forward(x):
        return model[2](checkpoint(front, x.requires_grad_(), use_reentrant=True))

    for batch in batches():
        backward(forward, optimizer, scaler, batch)
        scaler.step(optimizer)  # overflow-is-hidden
        scaler.update()


@_fails("skipped-step-changes-weights")
def decays_weights_by_no_more_than_rounding():
    model, optimizer, scaler = setup()
    for batch in batches():
        train(model, optimizer, scaler, [batch])
        model[0].weight.data.mul_(1 - 2e-7)


@_fails("float16-without-a-scaler")
def trains_in_float16_with_a_disabled_scaler():
    (model, optimizer, _), scaler = setup(), GradScaler("cpu", enabled=False)
    for batch in batches():
        backward(model, optimizer, scaler, batch)
        scaler.step(optimizer)  # float16-without-a-scaler


def _with_binary_cross_entropy(device):
    model, optimizer, scaler = setup()
    for x, y in batches():
        optimizer.zero_grad()
        with torch.autocast(device, torch.float16):
            loss = nn.BCELoss()(model(x).sigmoid(), (y > 0).float())  # refused-on-cuda
        scaler.scale(loss).backward()
        step(optimizer, scaler)


@_fails("refused-on-cuda")
def has_binary_cross_entropy_in_a_region_for_cuda():
    _with_binary_cross_entropy("cuda")


@_fails("refused-on-cuda")
def has_binary_cross_entropy_in_a_float16_region():
    _with_binary_cross_entropy("cpu")


@_fails("raises-only-in-16-bits")
def unscales_float16_weights():
    model, optimizer, scaler = setup()
    model.half()
    for batch in batches():
        backward(model, optimizer, scaler, batch)
        scaler.step(optimizer)  # raises-only-in-16-bits
        scaler.update()


@_fails("step-in-a-caching-region")
def trains_in_bfloat16_inside_a_region():
    model, optimizer, _ = setup()
    with torch.autocast("cpu", torch.bfloat16):
        for x, y in batches():
            optimizer.zero_grad()
            (model(x) - y).square().mean().backward()
            optimizer.step()  # step-in-a-caching-region


@_fails("loss-is-not-scaled-once")
def leaves_the_second_optimizers_loss_unscaled():
    (left, left_optimizer, scaler), (right, right_optimizer, _) = setup(), setup()
    for batch in batches():
        backward(left, left_optimizer, scaler, batch)
        step(left_optimizer, scaler)
        right_optimizer.zero_grad()
        loss_of(right, batch).backward()  # loss-is-not-scaled-once
        step(right_optimizer, scaler)


@_fails("update-comes-too-early")
def accumulates_for_one_optimizer_across_updates():
    (left, left_optimizer, scaler), (right, right_optimizer, _) = setup(), setup()
    for number, batch in enumerate(batches(8)):
        left.zero_grad()
        scaler.scale(loss_of(left, batch) + loss_of(right, batch)).backward()
        scaler.step(left_optimizer)
        if number % 2:
            scaler.step(right_optimizer)
            right.zero_grad()
        scaler.update()  # update-comes-too-early


@_fails("float16-without-a-scaler")
def leaves_the_scaler_out_of_a_second_phase():
    train(*setup())
    model, optimizer, _ = setup()
    for batch in batches():
        optimizer.zero_grad()
        loss_of(model, batch).backward()
        optimizer.step()  # float16-without-a-scaler


@_fails("overflow-is-hidden")
def replaces_nan_only_midway():
    _hiding(lambda number: number == 5, 1)


@_fails("overflow-is-hidden")
def clamps_inf_in_a_hook():
    model, optimizer, scaler = setup()
    for p in model.parameters():
        p.register_hook(lambda gradient: gradient.clamp(-1e9, 1e9))
    for batch in batches():
        backward(model, optimizer, scaler, batch)
        scaler.step(optimizer)  # overflow-is-hidden
        scaler.update()


@_fails("scaled-gradients-are-changed")
def clips_by_a_norm_that_is_partly_scaled():
    (left, left_optimizer, scaler), (right, right_optimizer, _) = setup(), setup()
    for batch in batches():
        backward(left, left_optimizer, scaler, batch)
        backward(right, right_optimizer, scaler, batch)
        scaler.unscale_(left_optimizer)
        clip_grad_norm_([left[0].weight, right[0].weight], 1)  # scaled-gradients-are-changed
        scaler.step(left_optimizer)
        step(right_optimizer, scaler)


@_fails("step-in-a-caching-region")
def turns_autocast_on_for_good():
    torch.set_autocast_enabled("cuda", True)
    model, optimizer, scaler = setup()
    for x, y in batches():
        optimizer.zero_grad()
        scaler.scale((model(x) - y).square().mean()).backward()
        scaler.step(optimizer)  # step-in-a-caching-region
        scaler.update()
