"""This names the first operator that differs in a step. It explains, and decides no verdict.

Two runs that agree need not list the same operators: one may have further views, or compute what
nothing uses. So they are aligned by their values, and not by their positions.
"""

import re
from collections.abc import Iterator
from itertools import permutations

from parity_tests.traces.detail import Detail, NoDetail, Operator, value_of
from parity_tests.traces.divergence import (
    Divergence,
    FirstOperator,
    RunState,
    likely_cause,
    size_of,
)

_OF_THE_FORWARD_PASS = ("tensors", "buffers", "losses")
OF_THE_PASSES = (*_OF_THE_FORWARD_PASS, "skipped", "gradients")
_MOST_OTHERS = 3
# Their backward only hands the gradient on.
_HANDING_ON = re.compile(
    r"aten::(add_?|alias|clone|contiguous|detach|flatten|permute|reshape|select|slice|squeeze|t"
    r"|transpose|unsqueeze|view)(\.|$)"
)


def explain(found: Divergence, one: RunState, other: RunState) -> None:
    """Adds to a divergence what the detail of its step shows, if both runs have it."""
    try:
        details = [Detail(run.name, run.now.detail) for run in (one, other) if run.now.detail]
    except NoDetail as why:
        found.detail = f"No operator can be named. {why}"
        return
    if len(details) < 2:
        return
    right, wrong = details
    named = _in_the_forward_pass(right, wrong)
    if not named and found.part in _OF_THE_FORWARD_PASS:
        found.detail = (
            "No operator in the model's forward pass gives another result. "
            f"Look at what makes {found.what} from them."
        )
        return
    found.operator, found.detail = named or _in_the_backward_pass(right, wrong)
    found.cause = likely_cause(found, one, other)


def _headline(run: Detail, operator: Operator, direction: str) -> tuple[FirstOperator, str]:
    first = FirstOperator(operator.name, operator.module, operator.line, direction, run.run)
    return first, f"First operator that differs, in the {direction} pass: {operator}."


class _Novelties:
    """These are the tensors of one run whose values the other run never has."""

    def __init__(self, run: Detail, other: Detail) -> None:
        known = set(map(value_of, other.tensors.values()))
        self.run = run
        self.numbers = {n for n, tensor in run.tensors.items() if value_of(tensor) not in known}
        made = self.numbers & run.maker.keys()
        self.sources = [
            operator
            for operator in run.operators
            if made.intersection(operator.results) and not made.intersection(operator.arguments)
        ]
        # These are the outputs that lead to the loss, and the novelties that they come from.
        self.lasting = made & run.gradients.keys() - run.readers.keys()
        for operator in reversed(run.operators):
            if self.lasting.intersection(operator.results):
                self.lasting |= made.intersection(operator.arguments)
        self._by_arguments: dict[object, list[Operator]] = {}
        for source in self.sources:
            if None not in (arguments := run.values(source.arguments)):
                self._by_arguments.setdefault(arguments or source.name, []).append(source)

    def twin_of(self, operator: Operator, its_run: Detail) -> Operator | None:
        """Returns what this run does with the same arguments, if that is novel too."""
        twins = self._by_arguments.get(its_run.values(operator.arguments) or operator.name, [])
        return min(twins, key=lambda twin: twin.identity != operator.identity, default=None)

    def first_source(self, other: "_Novelties") -> Operator | None:
        """What only one run computes, and what leads to no other output, is harmless."""
        for source in self.sources:
            if self.lasting.intersection(source.results) or other.twin_of(source, self.run):
                return source
        return None


def _in_the_forward_pass(right: Detail, wrong: Detail) -> tuple[FirstOperator, str] | None:
    pairs = permutations([_Novelties(wrong, right), _Novelties(right, wrong)])
    firsts = [(source, one, two) for one, two in pairs if (source := one.first_source(two))]
    if not firsts:
        return None
    # If one run has a further operator, the other's next one only seems to differ.
    operator, ours, theirs = min(firsts, key=lambda f: f[0].identity in f[2].run.identities)
    run, other, twin = ours.run, theirs.run, theirs.twin_of(operator, ours.run)
    if twin and twin.identity == operator.identity:
        sizes = (
            size_of(other.tensors[want], run.tensors[got])
            for want, got in zip(twin.results, operator.results, strict=False)
            if want in other.tensors and got in run.tensors
        )
        size = next(filter(None, sizes), "there are more or fewer")
        remark = f"It takes the same tensors in both runs, and gives {run.run} another: {size}."
        remark += " Compare its options, and what it runs on."
    elif ours.numbers.intersection(operator.arguments):
        remark = "It is given a tensor that differs already, and that no recorded operator made."
    elif rival := twin or theirs.first_source(ours):
        remark = f"That is in {run.run}, while {other.run} goes on with {rival}."
    else:
        remark = f"Only {run.run} has its result."
    first, headline = _headline(run, operator, "forward")
    return first, f"{headline} {remark}"


def _in_the_backward_pass(right: Detail, wrong: Detail) -> tuple[FirstOperator | None, str]:
    counterparts = dict(right.by_likeness())
    pairs = [
        (want, got)
        for key, got in wrong.by_likeness()
        if (want := counterparts.get(key)) is not None
        and len(right.gradients.get(want, ())) == len(wrong.gradients.get(got, ())) > 0
    ]
    if not pairs:
        return None, "The forward passes are equal, and no gradient in them could be compared."
    # The backward pass meets the last tensor first.
    for want, got in reversed(pairs):
        if size := next(
            filter(None, map(size_of, right.gradients[want], wrong.gradients[got])), ""
        ):
            break
    else:
        return None, (
            f"The forward and backward passes are equal, in all {len(pairs):,} gradients that were "
            "compared. Look at what is done to the gradients outside them."
        )
    wants, gots = map(set, zip(*pairs, strict=True))
    suspects = [
        (_innocence(operator, run, other), run, operator)
        for run, other, number, compared in ((wrong, right, got, gots), (right, wrong, want, wants))
        for operator in _givers(run, number, compared)
    ]
    if not suspects:
        return None, (
            "The forward passes are equal, and the gradient that comes into the model differs: "
            f"{size}. Look at the loss, its factor and the scale."
        )
    suspects.sort(key=lambda suspect: suspect[0])
    _, run, operator = suspects[0]
    first, headline = _headline(run, operator, "backward")
    text = f"{headline} Its argument gets another gradient in {wrong.run}: {size}."
    if function := run.function_of(operator):
        return first, f"{text} In {run.run}, its backward is that of the custom {function}."
    rest = {op.identity: str(op) for *_, op in suspects if not _HANDING_ON.match(op.name)}
    rest.pop(operator.identity, None)
    if others := list(rest.values())[:_MOST_OTHERS]:
        text += f" That gradient also comes from {'; '.join(others)}."
    return first, f"{text} Compare its options, what it runs on, and any hook on its result."


def _innocence(operator: Operator, run: Detail, other: Detail) -> tuple[bool, ...]:
    """A gradient may be a sum from several operators, of which the least innocent is named."""
    is_in_both = operator.identity in other.identities
    is_odd = run.function_of(operator) or (operator.name == "aten::detach" and not is_in_both)
    return not is_odd, bool(_HANDING_ON.match(operator.name)), is_in_both


def _givers(run: Detail, number: int, compared: set[int]) -> Iterator[Operator]:
    """Yields the operators between a tensor and the next ones whose gradients were compared."""
    reached, between = {number}, []
    for operator in run.operators:
        if reached.intersection(operator.arguments):
            between.append(operator)
            reached.update(result for result in operator.results if result not in compared)
    leading, givers = set(compared), []
    for operator in reversed(between):
        if leading.intersection(operator.results):
            givers.append(operator)
            leading.update(operator.arguments)
    return reversed(givers)
