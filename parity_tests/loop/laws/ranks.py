"""Ranks stay together: when one overflows alone, none hangs, and their weights stay equal."""

from collections.abc import Iterator

from parity_tests.loop.faults import NotShown, fault
from parity_tests.loop.laws.overflow import SCALE, steps_by_kind
from parity_tests.loop.recording import Conditions, Line, Overflow, Recording, RerunAll
from parity_tests.loop.report import Fault, LoopReport


def check(run: RerunAll, clean: list[Recording], report: LoopReport) -> Iterator[Fault]:
    step, rank = steps_by_kind(clean[-1])[0][0], clean[-1].rank
    shared = _shared_weights(clean)
    backward = Overflow(step.number, len(step.scalings), rank=rank)
    nan, inf = (backward._replace(in_forward=True, without_nan=way) for way in (False, True))
    for overflow in (backward, nan, inf) if clean[-1].has_scaled else (nan, inf):
        # It goes to the end, where a rank that has dropped a batch leaves the others waiting.
        trial = run(Conditions(clean[0].conditions.steps, SCALE, overflow=overflow))
        yield from _check_weights(trial, shared)
        yield from hang(trial)
        if overflow is backward and (failed := next((each for each in trial if each.error), None)):
            raise NotShown.of(failed)
        if shared:
            yield from _check_batches(trial, clean)
    report.tried.append(
        f"{len(clean)} ranks, of which rank {rank} alone was spoilt at step {step.number}"
    )
    if own := sorted(clean[0].names.keys() - shared):
        report.tried.append(f"not equal on all ranks in any case: {clean[0].some(own)}")


def hang(ranks: list[Recording]) -> Iterator[Fault]:
    """gloo raises or aborts where NCCL would wait for ever, so that is a hang too."""
    conditions = ranks[0].conditions
    errors = [each.error for each in ranks if each.error]
    is_ours = bool(conditions.overflow) and any(error.is_hang for error in errors)
    if ranks[1:] and errors and (is_ours or all(error.is_between_ranks for error in errors)):
        waiting = [each for each in ranks if each.error and _place(each)]
        places = "".join(f"\nRank {each.rank} {_state(each)}." for each in ranks)
        number = conditions.overflow.step if conditions.overflow else len(ranks[0].steps) + 1
        seen = f"In the run {conditions}, the ranks do not make the same calls.{places}"
        yield fault("ranks-hang", number, seen, line=_place(waiting[0]) if waiting else None)


def _place(rank: Recording) -> Line:
    return rank.error.line if rank.has_ended and rank.error else rank.place.line


def _state(rank: Recording) -> str:
    if rank.has_ended and not (rank.error and rank.error.line):
        return f"has ended after step {len(rank.steps)}"
    return f"waits after step {len(rank.steps)}" + (f", at {_place(rank)}" if _place(rank) else "")


def _shared_weights(clean: list[Recording]) -> set[int]:
    """A rank that holds a shard, or trains by itself, has weights of its own."""
    return set(clean[0].names) - {weight for _, weight, _ in _differences(clean)}


def _differences(ranks: list[Recording]) -> Iterator[tuple[int, int, Recording]]:
    for other in ranks[1:]:
        for ours, theirs in zip(ranks[0].steps, other.steps, strict=False):
            for weight, digest in ours.after.items():
                is_nan_on_both = weight in ours.non_finite and weight in theirs.non_finite
                if theirs.after.get(weight) != digest and not is_nan_on_both:
                    yield ours.number, weight, other


def _check_weights(trial: list[Recording], shared: set[int]) -> Iterator[Fault]:
    for number, weight, other in _differences(trial):
        if weight in shared:
            step, name = other.steps[number - 1], trial[0].names[weight]
            seen = (
                f"In the run {other.conditions}, {name} differs between the ranks "
                f"{trial[0].rank} and {other.rank} after step {number}."
            )
            line = (step.inspections or step.direct_steps or step.scalings)[0].line
            yield fault("ranks-part", number, seen, tensor=name, line=line)
            return


def _check_batches(trial: list[Recording], clean: list[Recording]) -> Iterator[Fault]:
    """A rank that leaves out its step or its backward pass gets a further batch into that step."""
    overflow = trial[0].conditions.overflow
    assert overflow
    at = slice(overflow.step - 1, overflow.step)
    steps = [step for each in trial for step in each.steps[at]]
    if len({(step.passes, len(step.scalings)) for each in clean for step in each.steps[at]}) > 1:
        return
    if len({len(step.scalings) for step in steps}) > 1:
        seen = f"With {overflow}, that rank leaves out a step that the others take."
        line = (steps[0].inspections or steps[0].direct_steps)[0].line
        yield fault("ranks-part", overflow.step, seen, line=line)
    elif trial[0].was_stopped and len({step.passes for step in steps}) > 1:  # so it met no end
        seen = (
            f"With {overflow}, that rank drops a batch and the others do not. From then on it is a "
            "batch ahead, so they wait for it where its data ends."
        )
        yield fault("ranks-hang", overflow.step, seen, line=steps[-1].scalings[0].line)
