"""Compares two traces, as they are read."""

from collections import Counter
from collections.abc import Iterator
from heapq import merge
from itertools import groupby
from pathlib import Path

from msgspec.structs import replace

from parity_tests.errors import CouldNotRun
from parity_tests.output.text import count, one_line, table
from parity_tests.protocol import wire
from parity_tests.traces.course import Course
from parity_tests.traces.divergence import Run
from parity_tests.traces.trace import RepeatedStep, Step, Trace

_MOST_NAMED = 8


class _Tally:
    """Counts the steps to which each remark applies, and keeps the first of them."""

    def __init__(self) -> None:
        self._steps: Counter[tuple[str, str]] = Counter()
        self._first: dict[tuple[str, str], int] = {}

    def add(self, step: int, before: str, after: str = "", steps: int = 1) -> None:
        """The remark is the words before the number of steps, and those after it."""
        remark = before, after
        if remark not in self._steps and len(self._steps) >= _MOST_NAMED:
            remark = "more is lacking in", ""
        self._steps[remark] += steps
        self._first.setdefault(remark, step)

    @property
    def remarks(self) -> list[str]:
        return [
            f"{before} {count(steps, 'step')}, from step {self._first[before, after]}{after}"
            for (before, after), steps in self._steps.items()
        ]


class Traces(Course):
    def __init__(self, first: Path, second: Path) -> None:
        super().__init__([str(first), f"{second}{' (again)' * (first == second)}"], ["loss"])
        traces = dict(zip(self.sides, (Trace(first), Trace(second)), strict=True))
        self._is_one_file = first.samefile(second)
        self._has_other_names = self._ends_with_tensors = False
        self._without_steps = list(traces)
        # What one trace lacks or both lack is no pass. What is harmless is only named.
        self._lone, self._lacking, self._harmless = _Tally(), _Tally(), _Tally()
        self._start = 0
        try:
            self._read(traces)
            damage = [trace.damage for trace in traces.values() if trace.damage]
        except MemoryError:
            damage = ["There is too little memory to compare the traces. Give the process more."]
        if damage and not self.divergence:
            raise CouldNotRun(damage[0])
        self.warning = " ".join(damage)
        self._cut_short = [name for name, trace in traces.items() if trace.is_cut_short]

    def _read(self, traces: dict[str, Trace]) -> None:
        runs: dict[str, Run] = {}
        last = None
        lines = merge(*map(_named, traces, traces.values()), key=lambda line: line[1].step)
        for number, group in groupby(lines, lambda line: line[1].step):
            present = []
            for name, step in group:
                if name in runs:
                    runs[name].take(step)
                else:
                    runs[name] = Run(name, traces[name].header, step)
                present.append(runs[name])
                if not runs[name].is_at_start and name in self._without_steps:
                    self._without_steps.remove(name)
            if last is None:  # a resumed run starts where it likes, but it has to say so
                last = self._start = number if any(run.is_at_start for run in present) else 0
            if number > last + 1:
                self._lacking.add(last + 1, "both lack", steps=number - last - 1)
            last = number
            self._take(present)

    def _take(self, runs: list[Run]) -> None:
        """Takes the runs that have a line for this step."""
        if len(runs) == 2:
            self._set_aside_other_names(runs)
            self._set_aside_cleared_gradients(runs)
            self.compare(*runs)
        stepped = [run for run in runs if not run.is_at_start]
        if len(stepped) == 2:
            self._note_what_is_missing(runs)
            self.note(runs)
            return
        self.health.note_weights(runs[0].now)
        for run in stepped if len(runs) == 2 else runs:
            self._lone.add(run.now.step, f"{run.name} has", ", that the other lacks")

    def _note_what_is_missing(self, runs: list[Run]) -> None:
        step = runs[0].now.step
        for run, other in (runs, runs[::-1]):
            for what in _only_in(run.now, other.now):
                self._lone.add(step, f"only {run.name} has {what[:80]} in")
        if any(run.now.losses is None for run in runs):
            self._lacking.add(step, "the field `losses` is missing in")
        elif not any(run.now.losses for run in runs):
            self._harmless.add(step, "no loss was recorded in")
        self._ends_with_tensors = all(run.now.parameters for run in runs)
        if self._ends_with_tensors and not any(run.now.gradients for run in runs):
            self._harmless.add(step, "no gradients were compared in")

    def _set_aside_other_names(self, runs: list[Run]) -> None:
        """Models whose names all differ may still be equal, and only the rest can tell."""
        ours, theirs = (run.now.parameters for run in runs)
        if ours is None or theirs is None or ours == theirs or ours.keys() & theirs.keys():
            return
        self._has_other_names = True
        for run in runs:
            run.now = replace(run.now, parameters=None, gradients=None, buffers=None)

    def _set_aside_cleared_gradients(self, runs: list[Run]) -> None:
        """A loop may clear its gradients after the last `record`, and before it closes."""
        repeats = [run.now for run in runs if isinstance(run.now, RepeatedStep)]
        if not repeats or not all(run.now.parameters for run in runs):
            return
        kept = set.intersection(*map(_with_gradients, repeats))
        for run in runs:
            if _with_gradients(run.now) - kept:
                self._harmless.add(run.now.step, f"only {run.name} kept some gradients in")
            left = {name: t for name, t in (run.now.gradients or {}).items() if name in kept}
            run.now = replace(run.now, gradients=left or None)

    @property
    def objection(self) -> str | None:
        if self._is_one_file:
            return "COULD NOT RUN: these are one and the same file. Give the trace of each run"
        if self._without_steps:
            return f"COULD NOT RUN: {self._without_steps[0]} has no steps. See why that run stopped"
        if self._has_other_names:
            return "COULD NOT RUN: the traces have no parameter in common. Use the same names"
        incomplete = "INCOMPLETE: all that both traces have is identical, but"
        if self._lone.remarks:
            return f"{incomplete} one has more"
        if self._lacking.remarks or self._cut_short:
            return f"{incomplete} a part of the run is missing"
        if not self._ends_with_tensors:
            return f"{incomplete} the last step has no weights. Close the Recorder right after it"
        return super().objection

    @property
    def remarks(self) -> list[str]:
        return [
            *super().remarks,
            *([f"resumed after step {self._start}"] if self._start else []),
            *self._lone.remarks,
            *self._lacking.remarks,
            *(f"{name} ends in half a line" for name in self._cut_short),
            *self._harmless.remarks,
        ]

    def rows(self) -> list[list[str]]:
        last = {name: side.history[-1] for name, side in self.sides.items() if side.history}
        return [["", "last loss", "scale"]] + [
            [one_line(name), " ".join(f"{loss:.6g}" for loss in point.losses), f"{point.scale:g}"]
            for name, point in last.items()
        ]

    def text(self) -> str:
        lines = map(one_line, filter(None, [self.warning, *self.causes, self.verdict]))
        return "\n\n".join([table(self.rows()), *lines])

    def as_json(self) -> bytes:
        report = {
            "format": "amp-parity-comparison", "version": 1, "verdict": self.verdict,
            "exit_status": self.exit_status, "steps": self.steps, "divergence": self.divergence,
            "only_one_side_has": self._lone.remarks,
        }  # fmt: skip
        return wire.encode(report) + b"\n"


def _named(name: str, trace: Trace) -> Iterator[tuple[str, Step]]:
    return ((name, step) for step in trace)


def _with_gradients(step: Step) -> set[str]:
    return {name for name, gradient in (step.gradients or {}).items() if gradient.norm}


def _only_in(step: Step, other: Step) -> Iterator[str]:
    for part in ("parameters", "gradients", "buffers"):
        if getattr(step, part) and getattr(other, part) is None:
            yield f"the {part}"
    if step.losses and not other.losses:
        yield "the losses"
    yield from (f"input {name}" for name in step.inputs if name not in other.inputs)
    yield from (name for name in step.tensors if name not in other.tensors)
