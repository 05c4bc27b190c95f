"""This counts the values of 16-bit weights that an optimizer has never managed to move."""

from collections import defaultdict
from typing import Any

import torch
from torch import Tensor
from torch.optim.optimizer import register_optimizer_step_pre_hook as before_every_step

from parity_tests.loop.inside.places import users_line
from parity_tests.loop.inside.weights import Weights, parameters_of, plain
from parity_tests.loop.numbers.operators import HALVES
from parity_tests.loop.numbers.seen import Numbers, Updates

MOST_UNMOVED = 0.5  # of the values that have had a gradient
_SETTLED = 0.005  # the most by which the unmoved share still falls in a step
_HORIZON = 20  # steps, for which a fall is taken to go on


class Movements:
    def __init__(self, weights: Weights, numbers: Numbers) -> None:
        self._weights, self._numbers = weights, numbers
        self._first: dict[int, Tensor] = {}
        self._had_a_gradient: dict[int, Tensor] = {}
        self._has_moved: dict[int, Tensor] = {}
        self._rates: defaultdict[int, list[float]] = defaultdict(list)
        self._has_a_closed_branch = False
        before_every_step(self._before_step)

    def _before_step(self, optimizer: Any, *_: object) -> None:
        for number, weight in self._halves(optimizer).items():
            if number not in self._first:
                self._first[number] = first = plain(weight).clone()
                self._had_a_gradient[number] = torch.zeros_like(first, dtype=torch.bool)
                self._has_moved[number] = torch.zeros_like(first, dtype=torch.bool)

    def after_step(self, optimizer: Any, step: int) -> None:
        if not (halves := self._halves(optimizer)):
            return
        if not optimizer.step.__module__.startswith("torch.optim."):
            # It may keep what rounding takes, and add it later.
            self._numbers.has_unjudged_updates = True
            return
        unmoved, values = {}, 0
        for number in halves.keys() & self._first.keys():
            weight, had_a_gradient = halves[number], self._had_a_gradient[number]
            assert weight.grad is not None
            had_a_gradient |= plain(weight.grad) != 0
            self._has_a_closed_branch |= not had_a_gradient.any()
            self._has_moved[number] |= plain(weight) != self._first[number]
            unmoved[number] = int((had_a_gradient & ~self._has_moved[number]).count_nonzero())
            values += int(had_a_gradient.count_nonzero())
        if not values:
            return
        share, before = sum(unmoved.values()) / values, self._numbers.updates.get(id(optimizer))
        rate, is_warming_up = self._rate(optimizer)
        is_early = is_warming_up or not before or self._may_recover(share, before.unmoved - share)
        worst = max(unmoved, key=unmoved.__getitem__)
        dtype = str(halves[worst].dtype).removeprefix("torch.")
        updates = Updates(share, worst, dtype, rate, is_early, step, users_line())
        self._numbers.updates[id(optimizer)] = updates

    def _may_recover(self, share: float, fall: float) -> bool:
        """Under SGD, a branch that starts at 0 moves only once its gradients have grown."""
        is_fast_enough = share - _HORIZON * fall <= MOST_UNMOVED
        return fall > _SETTLED and (is_fast_enough or self._has_a_closed_branch)

    def _rate(self, optimizer: Any) -> tuple[float, bool]:
        """Returns the highest rate so far, and whether a higher one is to come."""
        rates, groups = self._rates[id(optimizer)], optimizer.param_groups
        rate = max(float(group["lr"]) for group in groups)
        is_rising = rate > max(rates, default=0)
        rates.append(rate)
        planned = max(float(group.get("initial_lr", 0)) for group in groups)  # by a scheduler
        return max(rates), is_rising or max(rates) <= planned / 2

    def _halves(self, optimizer: Any) -> dict[int, Tensor]:
        halves = (p for p in parameters_of(optimizer) if p.dtype in HALVES and p.grad is not None)
        return {min(self._weights.add([weight])): weight for weight in halves}
