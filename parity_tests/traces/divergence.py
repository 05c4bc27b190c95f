"""This finds where two runs first differ within a step, and guesses at the cause."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial

import msgspec

from parity_tests.traces.trace import Header, Line, RepeatedLine, Summary, Tensors

_UNSAMPLED = "The weights may have parted at a step whose tensors were not recorded."
_LAST_BITS = 2**-20  # of a float32
_SEEDING = (
    "Seed both just before the loop. Making a DataLoader's iterator draws a number, so take the "
    "batches before seeding, or give the loader its own generator=torch.Generator()."
)


class FirstOperator(msgspec.Struct):
    name: str
    module: str
    line: str
    direction: str  # forward or backward
    run: str  # the one that it was seen in


class Divergence(msgspec.Struct):
    step: int
    what: str  # a tensor's name, or loss, skip or scale
    size: str
    part: str  # the field of the trace
    cause: str = ""
    operator: FirstOperator | None = None
    detail: str = ""  # what the operators show, or why they show nothing

    def __str__(self) -> str:
        when = "at the start" if self.part == "start" else f"after step {self.step}"
        return f"{when}, first in {self.what}: {self.size}"


@dataclass
class RunState:
    """This is a run as far as it has been read."""

    name: str
    header: Header
    now: Line
    before: Line | None = None
    pointers: int | None = None  # Java's live native pointers, which only `train` sees

    @property
    def is_at_start(self) -> bool:
        return self.before is None and self.now.losses is None

    def take(self, line: Line, pointers: int | None = None) -> None:
        self.before, self.now, self.pointers = self.now, line, pointers


# Says by how much the values of a model's tensor differ, where the tensors are still at hand.
Measure = Callable[[str], str] | None


def first_divergence(one: RunState, other: RunState, measure: Measure) -> Divergence | None:
    found = next(_differences(one, other, measure), None)
    if found:
        if found.part != "scale" and (one.is_at_start or other.is_at_start):
            found.part = "start"
        found.cause = likely_cause(found, one, other)
    return found


def likely_cause(found: Divergence, one: RunState, other: RunState) -> str:
    cause = _cause(found.part, one, other)
    if found.operator and found.part == "gradients":  # which clears all that is done to them later
        cause = f"The loss is equal, but the {found.operator.direction} pass differs."
    return " ".join([cause, *_hints(found.part, one, other)])


def _differences(one: RunState, other: RunState, measure: Measure) -> Iterator[Divergence]:
    """Yields them in the order in which a step computes, so the first is nearest to the cause."""
    want, got = one.now, other.now

    def of_tensors(part: str, label: str = "{}", direction: int = 1) -> Iterator[Divergence]:
        rights, wrongs = getattr(want, part), getattr(got, part)
        if rights is None or wrongs is None or rights == wrongs:
            return
        is_of_model = part not in ("inputs", "tensors")  # of those, the user chooses what to record
        for name in list(rights | wrongs)[::direction]:
            right, wrong, what, size = rights.get(name), wrongs.get(name), label.format(name), ""
            if right is None or wrong is None:
                size = f"only {(one if right else other).name} has it" if is_of_model else ""
            else:
                exactly = partial(measure, what) if measure and is_of_model else None
                size = size_of(right, wrong, exactly)
            if size:
                yield Divergence(want.step, what, size, part)

    def of_values(part: str, what: str) -> Iterator[Divergence]:
        right, wrong = getattr(want, part), getattr(got, part)
        if repr(right) != repr(wrong):
            yield Divergence(want.step, what, f"{wrong}, not {right}", part)

    if one.is_at_start or other.is_at_start:
        yield from of_tensors("parameters")
        yield from of_tensors("buffers")
        yield from of_values("scale", "scale")
        return
    yield from of_tensors("inputs", "input {}")
    yield from of_tensors("tensors")
    yield from of_tensors("buffers")
    if want.losses and got.losses:
        yield from of_values("losses", "loss")
    if (want.skipped and got.skipped) or None not in (want.losses, got.losses):
        yield from of_values("skipped", "skip")
    yield from of_tensors("gradients", "{}.grad", -1)
    yield from of_values("scale", "scale")
    yield from of_tensors("parameters")


def size_of(right: Summary, wrong: Summary, exactly: Callable[[], str] | None = None) -> str:
    """Says by how much two tensors differ. It is empty if they are equal."""
    if (right.dtype.lower(), right.shape) != (wrong.dtype.lower(), wrong.shape):
        return f"it is {wrong.dtype} {[*wrong.shape]}, not {right.dtype} {[*right.shape]}"
    if right.digest.lower() == wrong.digest.lower():
        return ""
    return exactly() if exactly else _estimate(right, wrong)


def _estimate(right: Summary, wrong: Summary) -> str:
    root_of_size = math.sqrt(max(1, math.prod(map(float, right.shape))))
    gap = max(abs(wrong.norm - right.norm), abs(wrong.sum - right.sum) / root_of_size)
    if not right.norm or not math.isfinite(gap) or gap > right.norm / 100:
        return f"its norm is {wrong.norm:.4g}, not {right.norm:.4g}"
    return f"by at least {gap / right.norm:.1g} of its norm" if gap else "its values differ"


def _cause(part: str, one: RunState, other: RunState) -> str:
    want, got = one.now, other.now
    match part:
        case "start":
            return "The runs start from other weights. Load the same file in both."
        case "inputs":
            return "The runs take other batches. Compare their order, shuffling and preparation."
        case "tensors" | "buffers" | "losses":
            return _of_the_forward_pass(one, other)
        case "skipped" if len(want.skipped) != len(got.skipped):
            return "The Recorders were given other numbers of optimizers."
        case "skipped":
            return _of_a_skip(one, other)
        case "gradients":
            return _of_the_gradients(want.gradients or {}, got.gradients or {}, want.scale)
        case "scale":
            return "The scalers have other settings, or one is not updated once in each step."
    if want.rates and got.rates and want.rates != got.rates:
        return (
            f"The optimizer's learning rates are {got.rates} in {other.name}, and {want.rates} in "
            f"{one.name}. Compare the groups and the schedule."
        )
    if not want.gradients or not got.gradients:
        if one.before and one.before.parameters is None:
            return _UNSAMPLED
        return "No gradients were recorded. Record before they are cleared."
    return (
        "The gradients are equal, so the optimizer differs: its kind, options or groups. "
        "If those are equal too, see that Java uses ampparity.training's, and not libtorch's."
    )


def _of_the_forward_pass(one: RunState, other: RunState) -> str:
    want, got = one.now, other.now
    if want.precision and got.precision and want.precision != got.precision:
        plain = [run.name for run in (one, other) if run.now.precision == "float32"]
        if plain:
            return f"Autocast is off in {plain[0]}, and on in the other."
        return f"Autocast is {got.precision} in {other.name}, and {want.precision} in {one.name}."
    if one.before and other.before and want.random and got.random:
        drawing = [
            run.name for run in (one, other) if run.before and run.before.random != run.now.random
        ]
        if len(drawing) == 1:
            return f"Only {drawing[0]} drew random numbers. The other may be in evaluation mode."
        if drawing and one.before.random != other.before.random:
            return f"The random generators differ, and so does dropout. {_SEEDING}"
        if drawing and want.random != got.random:
            return f"One run draws more random numbers, so dropout differs. {_SEEDING}"
    if one.before and one.before.parameters is None:
        return _UNSAMPLED
    return f"The weights are equal, and the forward pass differs.{_of_unseen_inputs(want, got)}"


def _of_unseen_inputs(want: Line, got: Line) -> str:
    if not want.inputs or not got.inputs:
        return " The inputs were not recorded, and may differ."
    if want.inputs.keys() != got.inputs.keys():
        return " The inputs were recorded under other names, and may differ. Record them alike."
    return ""


def _of_a_skip(one: RunState, other: RunState) -> str:
    stepping, skipping = sorted((one, other), key=lambda run: sum(run.now.skipped))
    gradients = (skipping.now.gradients or {}).values()
    if gradients and all(math.isfinite(gradient.norm) for gradient in gradients):
        return f"{skipping.name} did not step its optimizer, though its gradients are finite."
    return (
        f"{stepping.name} missed a skip: it stepped where {skipping.name} found an overflow. "
        "Step only through the scaler."
    )


def _of_the_gradients(right: Tensors, wrong: Tensors, scale: float) -> str:
    if not right or not wrong:
        return "One run has no gradients. Record before they are cleared."
    if right.keys() != wrong.keys():
        return "Other parameters are trained. Compare which are frozen."
    ratios = [wrong[name].norm / t.norm for name, t in right.items() if 0 < t.norm < math.inf]
    is_one_factor = ratios and 0 < max(ratios) < 1.001 * min(ratios)
    if is_one_factor and max(ratios[0], 1 / ratios[0]) > 1.001:
        return (
            f"All gradients differ by a factor of {ratios[0]:.4g}, at a scale of {scale:g}. "
            "Compare the clipping, which must come after unscaling, and what divides the loss."
        )
    if is_one_factor and all(abs(ratio - 1) < _LAST_BITS for ratio in ratios):
        return (
            "The loss is equal, and the gradients differ only in their last bits. If they are "
            "clipped, give both the parameters in the same order, since their norm is a sum. "
            "Or else the backward pass differs."
        )
    return (
        "The loss is equal, so the backward pass differs, or what is done to the gradients. "
        "See that they are cleared in each step, and clipped alike."
    )


def _hints(part: str, one: RunState, other: RunState) -> Iterator[str]:
    if part in ("start", "inputs", "scale"):
        return
    is_repeated = any(isinstance(run.now, RepeatedLine) for run in (one, other))
    if is_repeated and part in ("parameters", "gradients", "buffers"):
        yield "This tensor was read when the Recorder closed. See that nothing changed it before."
    ours, theirs = one.header, other.header
    if ours.libtorch and theirs.libtorch and ours.libtorch != theirs.libtorch:
        yield f"The runs use libtorch {ours.libtorch} and {theirs.libtorch}, which is cause enough."
    elif ours.build and theirs.build and ours.build != theirs.build:
        yield (
            "The runs use another libtorch build or processor, which is cause enough. "
            "In Java, Libtorch.use takes that of Python's wheel."
        )
    if ours.threads and theirs.threads and ours.threads != theirs.threads:
        yield f"The runs use {ours.threads} and {theirs.threads} threads, which is cause enough."
