"""Faults that were found in published ports."""

import types

import torch

from tests.ports.planted import assign, in_autocast, in_scaler, then
from tests.ports.planted.faithful import GradScaler as Scaler
from tests.ports.planted.faithful import autocast as Region
from tests.ports.planted.faithful import f32


def _zeroes(self, optimizer):
    for gradient in self.gradients(optimizer):
        gradient.zero_()


def _one_flag(self, optimizer, found):
    self.flags.update(dict.fromkeys([*self.flags, optimizer], found))


def _moves_inside_step(self, optimizer):
    Scaler.step(self, optimizer)
    if self.enabled:
        self.move()


def _checks_afterwards(self, gradients):
    for gradient in gradients:
        self.multiply(gradient)
    return any(map(self.overflowed, gradients))


def _stops_at_the_first(self, gradients):
    return any(Scaler.check_and_multiply(self, [gradient]) for gradient in gradients)


def _keeps_the_first_parameters(self, optimizer):
    return vars(self).setdefault("own", list(Scaler.parameters(self, optimizer)))


def _keeps_the_cache_flag(self):
    self.write(*self.stack().pop()[:2], torch.is_autocast_cache_enabled())


def _if_asked_for(method):
    return lambda self, *arguments: method(self, *arguments) if self.asked_for else None


def _renamed(self):
    return {key.lstrip("_"): value for key, value in Scaler.state_dict(self).items()}


FAULTS = [
    in_scaler(
        "zeroes skipped gradients",
        "skipped-gradients-are-kept",
        skipped=_zeroes,
    ),
    in_scaler("one overflow flag", "skip-is-per-optimizer", note=_one_flag),
    in_scaler("zeroes, and has one flag", "skip-is-per-optimizer", skipped=_zeroes, note=_one_flag),
    in_scaler(
        "flag is never cleared",
        "update-needs-a-check",
        end_iteration=lambda self: assign(self, stages={}, flags={None: self.any_overflow()}),
        note=lambda self, optimizer, found: (
            self.flags.pop(None, None),
            Scaler.note(self, optimizer, found),
        ),
    ),
    in_scaler(
        "floor at 1",
        "scale-has-no-floor",
        backed_off=lambda self: max(Scaler.backed_off(self), 1.0),
    ),
    in_scaler(
        "grows to infinity",
        "growth-to-infinity-is-refused",
        grown=lambda self: f32(self.value * self.growth),
    ),
    in_scaler(
        "float growth factor",
        "growth-factor-is-a-double",
        "factors-multiply-in-double",
        grown=lambda self: Scaler.grown(
            types.SimpleNamespace(value=self.value, growth=f32(self.growth))
        ),
    ),
    in_scaler(
        "float backoff factor",
        "backoff-factor-is-a-double",
        "factors-multiply-in-double",
        backed_off=lambda self: f32(self.value * f32(self.backoff)),
    ),
    in_scaler(
        "grows at or past the interval",
        "growth-needs-equality",
        is_due=lambda self: self.tracker >= self.interval,
    ),
    in_scaler("takes update with no step", "update-needs-a-check", unchecked=["a check"]),
    in_scaler("takes a second step", "second-step", unchecked=["one step"]),
    in_scaler("takes a step with no gradients", "step-needs-a-gradient", unchecked=["gradients"]),
    in_scaler("takes float16 gradients", "float16-gradient-is-rejected", unchecked=["no float16"]),
    in_scaler("takes any factor", "factors-must-be-in-range", unchecked=["factors"]),
    in_scaler(
        "scales with a number",
        "scalar-float16-loss-is-promoted",
        multiply_loss=lambda self, loss: loss * self.value,
    ),
    in_scaler(
        "reports its scale when disabled",
        "disabled-passes-everything-through",
        get_scale=lambda self: self.value,
    ),
    in_scaler(
        "throws on sparse gradients",
        "sparse-gradient-is-unscaled",
        stored=lambda self, gradient: gradient,
    ),
    in_scaler(
        "keeps its own parameters",
        "added-parameters-are-noticed",
        parameters=_keeps_the_first_parameters,
    ),
    in_scaler(
        "first group twice",
        "every-group-is-unscaled-once",
        parameters=lambda self, optimizer: (
            optimizer.param_groups[0]["params"] * (len(optimizer.param_groups) > 1)
            + Scaler.parameters(self, optimizer)
        ),
    ),
    in_scaler(
        "first group only",
        "every-group-is-unscaled-once",
        parameters=lambda self, optimizer: optimizer.param_groups[0]["params"],
    ),
    in_scaler(
        "saves tracker 0",
        "saved-state-is-current",
        state_dict=lambda self: (
            Scaler.state_dict(self) | ({"_growth_tracker": 0} if self.enabled else {})
        ),
    ),
    in_scaler("renames saved keys", "saved-state-is-current", state_dict=_renamed),
    in_scaler(
        "scale in the loss's dtype",
        "float16-vector-keeps-its-dtype",
        "scalar-float16-loss-is-promoted",
        multiply_loss=lambda self, loss: loss * torch.tensor(self.value).to(loss.dtype),
    ),
    in_scaler(
        "throws on a missing gradient",
        "missing-gradient-is-passed-over",
        gradients=lambda self, optimizer: [self.stored(p.grad) for p in self.parameters(optimizer)],
    ),
    in_scaler(
        "ignores a new scale",
        "manual-update-keeps-the-tracker",
        set_by_hand=lambda self, scale: None,
    ),
    in_scaler(
        "step checks again",
        "inf-after-unscale-is-missed",
        skips=lambda self, optimizer: any(map(self.overflowed, self.gradients(optimizer))),
    ),
    in_scaler(
        "divides",
        "unscaling-multiplies-by-the-reciprocal",
        multiply=lambda self, gradient: gradient.div_(self.value),
    ),
    in_scaler(
        "checks after unscaling",
        "pytorch-99640",
        "reciprocal-can-be-infinite",
        check_and_multiply=_checks_afterwards,
    ),
    in_scaler(
        "checks a sum",
        "huge-finite-gradients-are-not-summed",
        "huge-finite-gradient-is-finite",
        overflowed=lambda self, gradient: not gradient.sum().isfinite(),
    ),
    in_scaler(
        "stops at the first bad tensor",
        "skipped-gradients-are-all-unscaled",
        "skipped-gradients-are-kept",
        check_and_multiply=_stops_at_the_first,
    ),
    in_scaler(
        "scale moves inside step",
        "inf-skips-the-step",
        "only-update-moves-the-scale",
        step=_moves_inside_step,
        update=lambda self, new_scale=None: (
            self.end_iteration() if new_scale is None else Scaler.update(self, new_scale)
        ),
    ),
    in_scaler(
        "backs off for ever",
        "overflow-is-forgotten-after-update",
        any_overflow=lambda self: vars(self).get("ever") or Scaler.any_overflow(self),
        back_off=then(Scaler.back_off, lambda self: assign(self, ever=True)),
    ),
    in_scaler(
        "grows one step late",
        "scale-grows-at-the-interval",
        is_due=lambda self: self.tracker == self.interval + 1,
    ),
    in_scaler(
        "clamps at the smallest normal",
        "scale-sinks-to-subnormals",
        backed_off=lambda self: max(Scaler.backed_off(self), 2.0**-126),
    ),
    in_scaler(
        "clamps at the largest float32",
        "growth-to-infinity-is-refused",
        grown=lambda self: min(f32(self.value * self.growth), torch.finfo().max),
    ),
    in_autocast(
        "disabled region is nothing",
        "disabled-region-switches-off",
        __enter__=_if_asked_for(Region.__enter__),
        __exit__=_if_asked_for(Region.__exit__),
    ),
    in_autocast(
        "clears at every exit", "inner-region-keeps-the-cache", clears=lambda self, depth: True
    ),
    in_autocast(
        "cache flag is not restored",
        "cache-flag-is-set-and-restored",
        restore=_keeps_the_cache_flag,
    ),
    in_autocast(
        "takes any dtype",
        "unsupported-dtype-disables",
        can_run=lambda self: self.device == "cpu" or Region.can_run(self),
    ),
    in_autocast(
        "enables CUDA without CUDA",
        "cuda-region-needs-cuda",
        can_run=lambda self: self.device == "cuda" or Region.can_run(self),
    ),
    in_autocast(
        "float16 becomes bfloat16",
        "cpu-runs-float16",
        chosen_dtype=lambda self, dtype: (
            torch.bfloat16
            if (self.device, dtype) == ("cpu", torch.float16)
            else Region.chosen_dtype(self, dtype)
        ),
    ),
    in_autocast("one state for the process", "state-is-per-thread", store=types.SimpleNamespace()),
    in_autocast(
        "flag is set before entry",
        "building-a-region-changes-nothing",
        constructed=lambda self: (
            assign(self, before=self.read()),
            torch.set_autocast_enabled(self.device, self.enabled),
        ),
        save=lambda self: self.stack().append(self.before),
    ),
    in_autocast(
        "no restore after an exception",
        "exception-restores",
        __exit__=lambda self, kind, *rest: (
            self.stack().pop() and None if kind else Region.__exit__(self)
        ),
    ),
]
