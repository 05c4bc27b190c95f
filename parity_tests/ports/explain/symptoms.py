"""An example is a program that ends at a call where the port starts to differ."""

import math
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from itertools import chain
from typing import NamedTuple

from msgspec.structs import asdict

from parity_tests.ports.plan.topics import overflows
from parity_tests.ports.run.trial import Difference, Trial
from parity_tests.protocol import ops

# If several differ at one call, the later ones mostly follow from the first.
_FIELDS = (
    "rejected", "parameters", "scale", "gradients", "optimizer", "buffer", "loss_changed",
    "autocast", "output", "dtypes", "state",
)  # fmt: skip
_IN_EVERY_PROGRAM = (
    ops.NewScaler | ops.Backward | ops.Step | ops.Update | ops.ZeroGrad | ops.Enter | ops.Exit
    | ops.Probe | ops.Bump
)  # fmt: skip


class Symptom(NamedTuple):
    call: str
    field: str
    move: str  # the oracle's; a program in which it makes another shows another fault
    is_finite: bool  # the port's scale


@dataclass(frozen=True, eq=False)
class Example:
    trial: Trial
    differences: list[Difference]  # those that start at the last call

    @property
    def program(self) -> ops.Program:
        return self.trial.program

    @cached_property
    def symptom(self) -> Symptom:
        field = min((field_of(d.path) for d in self.differences), key=_FIELDS.index)
        scale = self.trial.reply.observations[-1].scale
        is_finite = field != "scale" or math.isfinite(scale or 0)
        return Symptom(self.program[-1].kind, field, _oracles_move(self.trial), is_finite)

    @cached_property
    def traits(self) -> frozenset[str]:
        """These are all the things that are out of the ordinary in the program."""
        counts = Counter(op.kind for op in self.program)
        several = (f"several {k}" for k in ("new_scaler", "update", "enter") if counts[k] > 1)
        return frozenset(chain(several, *map(_traits, self.program)))


def examples_in(trial: Trial) -> Iterator[Example]:
    """Yields the first differences, since later ones may only follow from them.

    A saved key that is missing must not hide all that comes later, and a wrong scale must not hide
    wrong tensors at the same call.
    """
    missing = [d for d in trial.differences if _is_a_missing_key(d)]
    others = [d for d in trial.differences if not _is_a_missing_key(d)]
    if others:
        first = _first_of(others, trial)
        of_scale = [d for d in first.differences if field_of(d.path) in ("scale", "state")]
        rest = [d for d in first.differences if d not in of_scale]
        parts = [first.differences] if first.symptom.field == "rejected" else [rest, of_scale]
        yield from (Example(first.trial, part) for part in parts if part)
    if missing and not (others and others[0].index <= missing[0].index):
        yield _first_of(missing, trial)


def field_of(path: str) -> str:
    field = path.partition(".")[0]
    return "optimizer" if field in ("steps", "stepped_on", "optimizer_state") else field


def _traits(op: ops.Op) -> Iterator[str]:
    if not isinstance(op, _IN_EVERY_PROGRAM):
        yield op.kind
    defaults = dict(zip(op.__struct_fields__[::-1], op.__struct_defaults__[::-1], strict=False))
    for name, value in asdict(op).items():
        if name in ("init_scale", "scale"):
            yield from (f"scale is {kind}" for kind in _kinds(value) if value != 65536)
        elif name in ("gradients", "values"):
            numbers = set(chain(*value.values()) if isinstance(value, dict) else value)
            yield from (f"gradient is {kind}" for n in numbers for kind in _kinds(n) if n != 0.25)
        elif name == "shape" and math.prod(value) > 4:
            yield "long tensor"
        elif name in defaults and value != defaults[name]:
            yield f"{name} is {value}" if isinstance(value, str | bool) else name


def _kinds(number: float) -> Iterator[str]:
    if not 0 < number < math.inf:
        yield "negative" if -math.inf < number < 0 else str(number)
    size = abs(number)
    kinds = {
        "small": 0 < size <= 1,
        "tiny": 0 < size < 1e-18,
        "large": 65504 < size < math.inf,
        "huge": 1e18 < size < math.inf,
        "inexact": 0 < size < math.inf and math.frexp(size)[0] != 0.5,
    }
    yield from (kind for kind, holds in kinds.items() if holds)


def _is_a_missing_key(difference: Difference) -> bool:
    is_absent = difference.got is None or difference.path == "state.readable"
    return field_of(difference.path) == "state" and is_absent


def _first_of(differences: list[Difference], trial: Trial) -> Example:
    index = differences[0].index
    return Example(trial.up_to(index), [d for d in differences if d.index == index])


def _oracles_move(trial: Trial) -> str:
    before, after = (trial.expected * 2)[-2:]
    if after.rejected:
        return "rejects"
    if isinstance(trial.program[-1], ops.Step):
        return "skips" if repr(before.parameters) == repr(after.parameters) else "steps"
    if not isinstance(trial.program[-1], ops.Update):
        return ""
    if [*overflows(trial.program, trial.expected)][-1]:
        return "backs off"
    return "grows" if repr(before.scale) != repr(after.scale) else ""
