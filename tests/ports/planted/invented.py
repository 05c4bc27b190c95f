"""Faults that we have not met, but that a port could well have."""

import math

import torch

from tests.ports.planted import assign, in_autocast, in_scaler, then
from tests.ports.planted.faithful import GradScaler as Scaler
from tests.ports.planted.faithful import autocast as Region
from tests.ports.planted.faithful import f32


def _after_load(effect):
    return then(Scaler.load_state_dict, lambda self, state: self.enabled and effect(self))


def _live_state(self):
    live = vars(self).setdefault("live", {})
    live.update(Scaler.state_dict(self))
    return live


def _forgives_one_overflow(self):
    if vars(self).get("warned"):
        Scaler.back_off(self)
    assign(self, warned=True, tracker=0)


def _always_by_half(self):
    given, self.backoff = self.backoff, 0.5
    Scaler.back_off(self)
    self.backoff = given


def _stale_inverse(self):
    return vars(self).setdefault("cached", Scaler.inverse(self))


def _kept_by_count(self, optimizer):
    parameters = Scaler.parameters(self, optimizer)
    return vars(self).setdefault("kept", {}).setdefault((optimizer, len(parameters)), parameters)


def _by_raw_memory(self, gradient):
    stored = Scaler.stored(self, gradient)
    return stored.as_strided([stored.numel()], [1])


def _ten_overflows_reset(self):
    self.row = vars(self).get("row", 0) + 1
    return self.value if self.row > 10 else Scaler.backed_off(self)


FAULTS = [
    in_scaler(
        "grows inside step",
        "only-update-moves-the-scale",
        step=then(Scaler.step, lambda self, optimizer: assign(self, value=f32(self.value * 1.01))),
    ),
    in_scaler(
        "ignores the backoff factor",
        "overflow-backs-off",
        back_off=_always_by_half,
    ),
    in_scaler(
        "grows one step early",
        "scale-grows-at-the-interval",
        is_due=lambda self: self.tracker == self.interval - 1,
    ),
    in_scaler(
        "a disabled one throws on saving",
        "disabled-ignores-a-load",
        "disabled-passes-everything-through",
        state_dict=lambda self: Scaler.state_dict(self) if self.enabled else 1 / 0,
    ),
    in_scaler(
        "loads a disabled one's state",
        "disabled-state-is-refused",
        load_state_dict=lambda self, state: state and Scaler.load_state_dict(self, state),
    ),
    in_scaler("misses NaN", "nan-skips-the-step", overflowed=lambda self, g: g.isinf().any()),
    in_scaler(
        "misses -inf",
        "minus-inf-skips-the-step",
        overflowed=lambda self, g: g.numel() and not g.max() < math.inf,
    ),
    in_scaler(
        "checks a norm",
        "huge-finite-gradient-is-finite",
        overflowed=lambda self, g: not (g * g).sum().isfinite(),
    ),
    in_scaler(
        "checks in float32",
        "float64-beyond-float32-is-finite",
        "float64-uses-the-float32-reciprocal",
        overflowed=lambda self, g: not g.float().isfinite().all(),
    ),
    in_scaler(
        "checks against the float16 range",
        "gradient-beyond-float16-is-finite",
        overflowed=lambda self, g: not g.half().isfinite().all(),
    ),
    in_scaler(
        "misses the tail after full vectors",
        "overflow-is-found-anywhere",
        overflowed=lambda self, g: not g.flatten()[: g.numel() // 16 * 16 or None].isfinite().all(),
    ),
    in_scaler(
        "checks 64 tensors at most",
        "many-parameters-are-checked",
        "every-parameter-is-checked",
        parameters=lambda self, optimizer: Scaler.parameters(self, optimizer)[:64],
    ),
    in_scaler(
        "checks 65,536 values at most",
        "overflow-is-found-in-a-large-tensor",
        "overflow-is-found-anywhere",
        overflowed=lambda self, g: not g.flatten()[:65536].isfinite().all(),
    ),
    in_scaler(
        "throws on an empty gradient",
        "empty-gradient-counts-as-clean",
        overflowed=lambda self, g: not g.abs().max().isfinite(),
    ),
    in_scaler(
        "passes over bfloat16",
        "bfloat16-is-unscaled-in-float32",
        gradients=lambda self, optimizer: [
            g for g in Scaler.gradients(self, optimizer) if g.dtype != torch.bfloat16
        ],
    ),
    in_scaler(
        "passes over frozen parameters",
        "frozen-parameter-is-unscaled",
        parameters=lambda self, optimizer: [
            p for p in Scaler.parameters(self, optimizer) if p.requires_grad
        ],
    ),
    in_scaler(
        "unscales a repeated parameter once",
        "repeated-parameter-is-unscaled-twice",
        "shared-parameter-is-unscaled-twice",
        parameters=lambda self, optimizer: list(dict.fromkeys(Scaler.parameters(self, optimizer))),
    ),
    in_scaler(
        "keeps parameters while their count holds",
        "replaced-parameter-is-noticed",
        "added-parameters-are-noticed",
        parameters=_kept_by_count,
    ),
    in_scaler("ignores strides", "strided-gradient-has-gaps", stored=_by_raw_memory),
    in_scaler(
        "unscales a contiguous copy",
        "transposed-gradient-is-unscaled",
        "strided-gradient-has-gaps",
        stored=lambda self, g: Scaler.stored(self, g).contiguous(),
    ),
    in_scaler(
        "checks sparse sums",
        "sparse-duplicates-are-not-summed",
        "sparse-gradient-is-unscaled",
        skips=lambda self, optimizer: (
            Scaler.skips(self, optimizer)
            or any(
                p.grad is not None and p.grad.is_sparse and self.overflowed(p.grad.to_dense())
                for p in self.parameters(optimizer)
            )
        ),
    ),
    in_scaler(
        "reciprocal in double",
        "float64-uses-the-float32-reciprocal",
        inverse=lambda self: 1 / self.value if self.value else math.copysign(math.inf, self.value),
    ),
    in_scaler(
        "reciprocal in the gradient's dtype",
        "bfloat16-is-unscaled-in-float32",
        multiply=lambda self, g: g.mul_(torch.tensor(self.inverse()).to(g.dtype)),
    ),
    in_scaler(
        "stale reciprocal after a load",
        "load-takes-all-five",
        inverse=_stale_inverse,
        end_iteration=then(
            Scaler.end_iteration, lambda self: assign(self, cached=Scaler.inverse(self))
        ),
    ),
    in_scaler(
        "flushes subnormal gradients",
        "tiny-gradients-are-kept",
        multiply=then(Scaler.multiply, lambda self, g: g.mul_(~(g.abs() < 2.0**-126))),
    ),
    in_scaler(
        "loses the sign of zero",
        "tiny-gradients-are-kept",
        multiply=then(Scaler.multiply, lambda self, g: g.add_(0.0)),
    ),
    in_scaler(
        "any overflow skips every optimizer",
        "skip-is-per-optimizer",
        skips=lambda self, optimizer: self.any_overflow(),
    ),
    in_scaler(
        "backs off for each optimizer",
        "two-overflows-back-off-once",
        "skip-is-per-optimizer",
        back_off=lambda self: [Scaler.back_off(self) for flag in self.flags.values() if flag],
    ),
    in_scaler(
        "counts only stepped optimizers",
        "unscale-without-step-counts",
        any_overflow=lambda self: any(
            flag and self.stages[o] == "stepped" for o, flag in self.flags.items()
        ),
    ),
    in_scaler(
        "overflow keeps the tracker",
        "overflow-restarts-the-count",
        back_off=lambda self: assign(self, value=self.backed_off()),
    ),
    in_scaler("forgives the first overflow", "overflow-backs-off", back_off=_forgives_one_overflow),
    in_scaler(
        "stops backing off after ten", "each-overflow-backs-off", backed_off=_ten_overflows_reset
    ),
    in_scaler(
        "backs off by one over growth",
        "overflow-backs-off",
        backed_off=lambda self: f32(self.value / (self.growth or 1)),
    ),
    in_scaler(
        "ceiling at 2^24",
        "scale-grows-to-the-top",
        "scale-has-no-ceiling",
        grown=lambda self: min(Scaler.grown(self), 2.0**24),
    ),
    in_scaler(
        "floor at 2^-14",
        "scale-has-no-small-floor",
        "scale-has-no-floor",
        backed_off=lambda self: max(Scaler.backed_off(self), 2.0**-14),
    ),
    in_scaler(
        "scale kept in double",
        "factors-multiply-in-double",
        backed_off=lambda self: self.value * self.backoff,
    ),
    in_scaler(
        "scale rounded at construction",
        "scale-is-a-float32-once-used",
        constructed=lambda self: assign(self, value=f32(self.value)),
    ),
    in_scaler(
        "refuses a scale below zero",
        "degenerate-scales-are-kept",
        constructed=lambda self: self.require("sign", not self.enabled or not self.value < 0),
    ),
    in_scaler(
        "tracker modulo the interval",
        "loaded-tracker-past-the-interval",
        "growth-needs-equality",
        is_due=lambda self: (
            self.interval > 0 and self.tracker > 0 and self.tracker % self.interval == 0
        ),
    ),
    in_scaler(
        "tracker in a float32",
        "load-takes-a-large-tracker",
        "load-takes-all-five",
        load_state_dict=_after_load(lambda self: assign(self, tracker=int(f32(self.tracker)))),
    ),
    in_scaler(
        "manual update restarts the count",
        "manual-update-keeps-the-tracker",
        set_by_hand=lambda self, scale: assign(self, value=f32(scale), tracker=0),
    ),
    in_scaler(
        "setter restarts the count",
        "setters-take-effect",
        set_growth_interval=lambda self, value: assign(self, interval=value, tracker=0),
    ),
    in_scaler(
        "load forgets the tracker",
        "accelerate-4289",
        "load-takes-all-five",
        load_state_dict=_after_load(lambda self: assign(self, tracker=0)),
    ),
    in_scaler(
        "load ends the iteration",
        "load-keeps-a-pending-overflow",
        load_state_dict=_after_load(Scaler.end_iteration),
    ),
    in_scaler(
        "load starts the scaler",
        "load-does-not-start-the-scaler",
        "nothing-comes-before-scale",
        load_state_dict=_after_load(lambda self: assign(self, started=True)),
    ),
    in_scaler("saved state is live", "saved-state-is-a-snapshot", state_dict=_live_state),
    in_scaler(
        "scaling clears the flags",
        "scaling-is-legal-mid-iteration",
        multiply_loss=lambda self, loss: (
            self.flags.update(dict.fromkeys(self.flags, False)) or Scaler.multiply_loss(self, loss)
        ),
    ),
    in_scaler("takes a second unscale", "second-unscale", unchecked=["one unscale"]),
    in_scaler("needs no start", "nothing-comes-before-scale", unchecked=["started"]),
    in_scaler(
        "a skip is no step",
        "second-step-after-a-skip",
        "second-step",
        skipped=lambda self, optimizer: self.stages.update({optimizer: "unscaled"}),
    ),
    in_scaler(
        "update clears the weight cache",
        "scaler-works-inside-a-region",
        end_iteration=then(Scaler.end_iteration, lambda self: torch.clear_autocast_cache()),
    ),
    in_autocast(
        "never clears the cache", "last-exit-clears-the-cache", clears=lambda self, depth: False
    ),
    in_autocast(
        "clears only if enabled",
        "disabled-outer-region-holds-the-cache",
        "disabled-region-switches-off",
        clears=lambda self, depth: depth == 0 and self.enabled,
    ),
    in_autocast(
        "clears only if caching",
        "cache-is-cleared-whatever-the-flag",
        "cache-flag-is-set-and-restored",
        clears=lambda self, depth: depth == 0 and self.cache,
    ),
    in_autocast(
        "clears at entry",
        "inner-region-keeps-the-cache",
        save=then(Region.save, lambda self: torch.clear_autocast_cache()),
    ),
    in_autocast(
        "exit always switches off",
        "regions-nest",
        restore=lambda self: self.write(False, *self.stack().pop()[1:]),
    ),
    in_autocast(
        "dtype is not restored",
        "cpu-runs-float16",
        save=lambda self: self.stack().append((self.read()[0], self.dtype, self.read()[2])),
    ),
    in_autocast(
        "dtype is not inherited",
        "dtype-and-cache-flag-are-inherited",
        chosen_dtype=lambda self, dtype: (
            dtype or {"cpu": torch.bfloat16, "cuda": torch.float16}[self.device]
        ),
    ),
    in_autocast(
        "saves at construction",
        "building-a-region-changes-nothing",
        constructed=lambda self: assign(self, before=self.read()),
        save=lambda self: self.stack().append(self.before),
    ),
    in_autocast(
        "swallows exceptions",
        "exception-restores",
        __exit__=lambda self, *exception: Region.__exit__(self) or True,
    ),
    in_autocast(
        "nests 16 deep at most",
        "regions-nest-deeply",
        save=lambda self: Region.save(self) if len(self.stack()) < 16 else 1 / 0,
    ),
]
