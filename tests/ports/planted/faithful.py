"""A faithful port in the usual mutable style, cut into hooks so that a fault is one override."""

import math
import threading

import numpy as np
import torch

np.seterr(all="ignore")


def f32(value):
    return float(np.float32(value))


class GradScaler:
    unchecked = ()  # the misuse rules that it does not enforce

    def __init__(
        self,
        init_scale=65536.0,
        growth_factor=2.0,
        backoff_factor=0.5,
        growth_interval=2000,
        enabled=True,
    ):
        self.require("factors", not enabled or (growth_factor > 1 and backoff_factor < 1))
        self.value, self.enabled, self.started = init_scale, enabled, False
        self.growth, self.backoff, self.interval = growth_factor, backoff_factor, growth_interval
        self.tracker = 0
        self.stages, self.flags = {}, {}
        self.constructed()

    def constructed(self):
        pass

    def require(self, rule, holds):
        if not holds and rule not in self.unchecked:
            raise ArithmeticError(f"kaputt: {rule}")  # unlike torch's in type and in words

    def scale(self, loss):
        if not self.enabled:
            return loss
        self.started, self.value = True, f32(self.value)
        return self.multiply_loss(loss)

    def multiply_loss(self, loss):
        return loss * torch.tensor(self.value, dtype=torch.float32)

    def parameters(self, optimizer):
        return [p for group in optimizer.param_groups for p in group["params"]]

    def gradients(self, optimizer):
        return [self.stored(p.grad) for p in self.parameters(optimizer) if p.grad is not None]

    def stored(self, gradient):
        return gradient._values() if gradient.is_sparse else gradient

    def overflowed(self, gradient):
        return not gradient.isfinite().all()

    def inverse(self):
        return f32(np.divide(1.0, self.value))

    def multiply(self, gradient):
        gradient.mul_(self.inverse())

    def check_and_multiply(self, gradients):
        found = False
        for gradient in gradients:
            found |= bool(self.overflowed(gradient))
            self.multiply(gradient)
        return found

    def unscale_(self, optimizer):
        if not self.enabled:
            return
        self.require("started", self.started)
        self.require("one unscale", optimizer not in self.stages)
        gradients = self.gradients(optimizer)
        self.require("no float16", all(g.dtype != torch.float16 for g in gradients))
        if gradients:
            self.note(optimizer, self.check_and_multiply(gradients))
        self.stages[optimizer] = "unscaled"

    def note(self, optimizer, found):
        self.flags[optimizer] = found

    def skips(self, optimizer):
        return self.flags.get(optimizer, False)

    def skipped(self, optimizer):
        pass

    def hand_over(self, optimizer, scale, found):
        optimizer.grad_scale, optimizer.found_inf = scale, torch.tensor(float(found))
        optimizer.step()
        del optimizer.grad_scale, optimizer.found_inf

    def step_fused(self, optimizer):
        is_scaled = optimizer not in self.stages
        if is_scaled and (gradients := self.gradients(optimizer)):
            self.note(optimizer, any(map(self.overflowed, gradients)))
        self.stages[optimizer] = "stepped"
        scale = torch.tensor(self.value) if is_scaled else None
        self.hand_over(optimizer, scale, self.skips(optimizer))

    def step(self, optimizer):
        if self.enabled:
            self.require("started", self.started)
            self.require("one step", self.stages.get(optimizer) != "stepped")
            if getattr(optimizer, "_step_supports_amp_scaling", False):
                self.step_fused(optimizer)
                return
            if optimizer not in self.stages:
                self.unscale_(optimizer)
            self.require("gradients", optimizer in self.flags)
            self.stages[optimizer] = "stepped"
        if self.enabled and self.skips(optimizer):
            self.skipped(optimizer)
        else:
            optimizer.step()

    def update(self, new_scale=None):
        if not self.enabled:
            return
        self.require("started", self.started)
        if new_scale is None:
            self.require("a check", self.flags)
            self.move()
        else:
            self.set_by_hand(new_scale)
        self.end_iteration()

    def set_by_hand(self, scale):
        self.value = f32(scale)

    def any_overflow(self):
        return any(self.flags.values())

    def move(self):
        if self.any_overflow():
            self.back_off()
        else:
            self.tracker += 1
            if self.is_due():
                self.value, self.tracker = self.grown(), 0

    def back_off(self):
        self.value, self.tracker = self.backed_off(), 0

    def backed_off(self):
        return f32(self.value * self.backoff)

    def is_due(self):
        return self.tracker == self.interval

    def grown(self):
        grown = f32(self.value * self.growth)
        return grown if math.isfinite(grown) else self.value

    def end_iteration(self):
        self.stages.clear()
        self.flags.clear()

    def get_scale(self):
        return self.value if self.enabled else 1.0

    def state_dict(self):
        values = (self.value, self.growth, self.backoff, self.interval, self.tracker)
        return dict(zip(KEYS, values, strict=True)) if self.enabled else {}

    def load_state_dict(self, state):
        if self.enabled:
            self.require("a state", state)
            scale, self.growth, self.backoff, self.interval, self.tracker = map(state.get, KEYS)
            self.value = f32(scale) if self.started else scale

    def get_growth_factor(self):
        return self.growth

    def get_backoff_factor(self):
        return self.backoff

    def get_growth_interval(self):
        return self.interval

    def set_growth_factor(self, value):
        self.growth = value

    def set_backoff_factor(self, value):
        self.backoff = value

    def set_growth_interval(self, value):
        self.interval = value


KEYS = ("scale", "growth_factor", "backoff_factor", "growth_interval", "_growth_tracker")


class autocast:
    store = threading.local()

    def __init__(self, device_type, dtype=None, enabled=True, cache_enabled=None):
        self.device, self.asked_for = device_type, enabled
        self.dtype = self.chosen_dtype(dtype)
        self.cache = torch.is_autocast_cache_enabled() if cache_enabled is None else cache_enabled
        self.enabled = enabled and self.can_run()
        self.constructed()

    def constructed(self):
        pass

    def chosen_dtype(self, dtype):
        return dtype or torch.get_autocast_dtype(self.device)

    def can_run(self):
        if self.device == "cuda":
            return torch.cuda.is_available()
        return self.dtype in (torch.float16, torch.bfloat16)

    def read(self):
        enabled, dtype = torch.is_autocast_enabled, torch.get_autocast_dtype
        return enabled(self.device), dtype(self.device), torch.is_autocast_cache_enabled()

    def write(self, enabled, dtype, cache):
        torch.set_autocast_enabled(self.device, enabled)
        torch.set_autocast_dtype(self.device, dtype)
        torch.set_autocast_cache_enabled(cache)

    def stack(self):
        return vars(self.store).setdefault("stack", [])

    def save(self):
        self.stack().append(self.read())

    def restore(self):
        self.write(*self.stack().pop())

    def clears(self, depth):
        return depth == 0

    def __enter__(self):
        self.save()
        self.write(self.enabled, self.dtype, self.cache)
        torch.autocast_increment_nesting()

    def __exit__(self, *exception):
        if self.clears(torch.autocast_decrement_nesting()):
            torch.clear_autocast_cache()
        self.restore()
