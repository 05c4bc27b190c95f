"""Tells the differences that arise at a call from those that follow from earlier ones.

This only explains a failure. Any difference at all fails its program.
"""

import dataclasses
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import groupby
from operator import attrgetter
from typing import Literal

from parity_tests.ports.run.comparison import Difference
from parity_tests.ports.run.lockstep import Trial
from parity_tests.protocol import ops
from parity_tests.protocol.features import Feature
from parity_tests.protocol.world import World
from python_ref.state.floats import float32

# Where the first differs, it says nothing new if one of the others differs too.
SAID_BY = {
    "gradients": ("parameters",),
    "state": ("scale",),
    "optimizer": ("parameters", "gradients"),
    "buffer": ("parameters", "gradients"),
}
_OF_THE_OPTIMIZER = ("steps", "stepped_on", "optimizer_state")


@dataclass(frozen=True)
class Symptom:
    """What differs, and at which kind of call."""

    call: str
    what: str  # a field such as `scale`, a path such as `autocast.depth`, `accepts` or `rejects`
    how: Literal["rounding", "larger", ""] = dataclasses.field(default="", compare=False)

    @property
    def field(self) -> str:
        return "rejected" if self.what in ("accepts", "rejects") else self.what.partition(".")[0]


def fresh_differences(
    trial: Trial, differences: Sequence[Difference]
) -> tuple[list[list[Difference]], int]:
    """Those of each call that read nothing wrong; and how many calls did read something wrong."""
    by_call = {i: list(group) for i, group in groupby(differences, attrgetter("index"))}
    fresh, blind = [], 0
    world, saved_wrongly = World(), False
    wrong: dict[str, Difference] = {}
    ever_wrong: dict[str, Difference] = {}
    spoiled: set[Feature] = set()  # the scaler or autocast, whose hidden state may differ by now
    for index, op in enumerate(trial.program if differences else ()):
        parts = _parts_used_by(op)
        # A saved value that was wrong before only comes into sight again at these.
        old = ever_wrong if isinstance(op, ops.WatchOp) else wrong
        new = [d for d in by_call.get(index, []) if d.path not in old]
        reads_wrong = any(path in wrong for path in _tensors_read_by(op, world))
        if parts & spoiled or reads_wrong or (saved_wrongly and isinstance(op, ops.Restore)):
            spoiled |= parts
            blind += 1
        elif new and not _follows_from_the_state(op, wrong):
            fresh.append(new)
        wrong = {difference.path: difference for difference in by_call.get(index, [])}
        ever_wrong |= wrong
        if isinstance(op, ops.Save):
            saved_wrongly = any(path.startswith("state.") for path in wrong)
        if ("rejected" in wrong and not isinstance(op, ops.RunOperator)) or (
            isinstance(op, ops.Forward) and new
        ):
            spoiled |= parts
        # A step that only one side took: the update will follow from what each has found.
        if "scale" in wrong or any(_is_a_skip(difference, trial) for difference in new):
            spoiled.add(Feature.SCALER)
        if any(path.startswith("autocast.") for path in wrong):
            spoiled.add(Feature.AUTOCAST)
        world.take(op)
    return fresh, blind


def symptoms_in(op: ops.Op, fresh: Sequence[Difference]) -> dict[Symptom, list[Difference]]:
    """A call that only one side rejects has that symptom alone."""
    found: dict[Symptom, list[Difference]] = {}
    call = op.operator if isinstance(op, ops.RunOperator) else op.kind
    for difference in fresh:
        if difference.path == "rejected":
            return {Symptom(call, "rejects" if difference.got else "accepts"): list(fresh)}
    for what, group in groupby(fresh, _what):
        differences = list(group)
        # A weight is off by what its gradient is.
        numbers = [d for d in fresh if _what(d) == "gradients"] if what == "parameters" else []
        symptom = Symptom(call, what, _how(numbers or differences))
        found.setdefault(symptom, []).extend(differences)
    return found


def independent(symptoms: Sequence[Symptom]) -> Iterator[Symptom]:
    """Without those that say again what another of the same call says."""
    fields = {symptom.field for symptom in symptoms}
    return (symptom for symptom in symptoms if fields.isdisjoint(SAID_BY.get(symptom.field, ())))


def field_of(path: str) -> str:
    field = path.partition(".")[0]
    return "optimizer" if field in _OF_THE_OPTIMIZER else field


def _what(difference: Difference) -> str:
    field, key = field_of(difference.path), difference.path.partition(".")[2]
    if field == "autocast":
        return f"{field}.{key.removeprefix('cpu_').removeprefix('cuda_')}"
    return "state.missing" if field == "state" and difference.got is None else field


def _is_a_skip(difference: Difference, trial: Trial) -> bool:
    field, _, name = difference.path.partition(".")
    if field == "steps":
        return True
    if field != "parameters" or not isinstance(trial.program[difference.index], ops.Step):
        return False
    before = trial.expected[difference.index - 1].parameters.get(name)
    return repr(before) in (repr(difference.wanted), repr(difference.got))


def _parts_used_by(op: ops.Op) -> set[Feature]:
    if isinstance(op, ops.Forward | ops.BackwardLoss | ops.Repeat):
        return {Feature.SCALER, Feature.AUTOCAST}
    if isinstance(op, ops.NewScaler | ops.ScalerOp | ops.WatchOp):
        return {Feature.SCALER}
    in_regions = ops.RegionOp | ops.Probe | ops.RunOperator | ops.CallInRegion | ops.SwitchThread
    return {Feature.AUTOCAST} if isinstance(op, in_regions) else set()


def _tensors_read_by(op: ops.Op, world: World) -> list[str]:
    if isinstance(op, ops.Step | ops.Unscale):
        held = world.held_by(op.optimizer)
        states = (f"optimizer_state.{op.optimizer}.{name}.momentum_buffer" for name in held)
        return [*states, *(f"gradients.{name}" for name in held)]
    if isinstance(op, ops.ShareBuffer):
        return [f"gradients.{name}" for name in world.parameters]
    if isinstance(op, ops.Probe | ops.Forward | ops.CallInRegion):
        return [f"parameters.{name}" for name in world.parameters]
    return []


def _follows_from_the_state(op: ops.Op, wrong: dict[str, Difference]) -> bool:
    """A key that is missing says nothing of what the scaler holds."""
    saved = [d for path, d in wrong.items() if path.startswith("state.")]
    if isinstance(op, ops.Load | ops.Restore):
        return bool(saved)
    return isinstance(op, ops.Update | ops.GetSettings) and any(d.got is not None for d in saved)


def _how(differences: Sequence[Difference]) -> Literal["rounding", "larger", ""]:
    if all(_is_rounding(difference.wanted, difference.got) for difference in differences):
        return "rounding"
    wanted, got = differences[0].wanted, differences[0].got
    if isinstance(wanted, float) and isinstance(got, float) and abs(got) > abs(wanted):
        return "larger"
    return ""


def _is_rounding(wanted: object, got: object) -> bool:
    """Only for naming the cause: a difference in the last bit fails like any other."""
    if isinstance(wanted, list) and isinstance(got, list) and len(wanted) == len(got):
        return all(
            repr(a) == repr(b) or _is_rounding(a, b) for a, b in zip(wanted, got, strict=True)
        )
    if isinstance(wanted, float) and isinstance(got, float):
        is_near = math.isclose(wanted, got, rel_tol=2**-21) or wanted == float32(got)
        return is_near and wanted != got
    return False
