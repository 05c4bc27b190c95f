"""`amp-parity compare` compares two traces as it reads them."""

from heapq import merge
from itertools import groupby, repeat
from pathlib import Path
from typing import Any

from msgspec.structs import replace

from parity_tests.errors import CouldNotRun
from parity_tests.output.text import one_line
from parity_tests.traces.comparison import INCOMPLETE, Comparison
from parity_tests.traces.divergence import Divergence, RunState
from parity_tests.traces.operators import OF_THE_PASSES
from parity_tests.traces.trace import Line, RepeatedLine, Trace


class TraceComparison(Comparison):
    command, json_format = "compare", "amp-parity-comparison"

    def __init__(self, first: Path, second: Path) -> None:
        names = [str(first), f"{second} (again)" if first == second else str(second)]
        super().__init__(names, ["loss"])
        self._traces = dict(zip(names, (Trace(first), Trace(second)), strict=True))
        self._is_one_file, self._has_other_names = first.samefile(second), False
        self._states: dict[str, RunState] = {}
        self._start = 0
        try:
            self._read()
            damage = [trace.damage for trace in self._traces.values() if trace.damage]
        except MemoryError:
            damage = ["There is too little memory to compare the traces. Give the process more."]
        if damage and not self.divergence:
            raise CouldNotRun(damage[0])
        self.warning = " ".join(damage)
        self._cut_short = [name for name, trace in self._traces.items() if trace.is_cut_short]

    def _read(self) -> None:
        states, last = self._states, None
        named = (zip(repeat(name), trace) for name, trace in self._traces.items())
        lines = merge(*named, key=lambda pair: pair[1].step)
        for step, group in groupby(lines, lambda pair: pair[1].step):
            runs = []
            for name, line in group:
                if name in states:
                    states[name].take(line)
                else:
                    states[name] = RunState(name, self._traces[name].header, line)
                runs.append(states[name])
            if last is None:  # a resumed run starts where it likes, but it has to say so
                last = self._start = step if any(run.is_at_start for run in runs) else 0
            if step > last + 1:
                self._lacking.add(last + 1, "both lack", steps=step - last - 1)
            last = step
            if len(runs) == 2:
                self._set_aside_other_names(runs)
                self._set_aside_cleared_gradients(runs)
                if found := self.compare(runs[0], runs[1]):
                    _ask_for_detail(found, runs)
            self.count_step(runs)

    def _set_aside_other_names(self, runs: list[RunState]) -> None:
        """Models whose names all differ may still be equal, and only the rest can tell."""
        ours, theirs = (run.now.parameters for run in runs)
        if ours is None or theirs is None or ours == theirs or ours.keys() & theirs.keys():
            return
        self._has_other_names = True
        for run in runs:
            run.now = replace(run.now, parameters=None, gradients=None, buffers=None)

    def _set_aside_cleared_gradients(self, runs: list[RunState]) -> None:
        """A loop may clear its gradients after the last `record`, and before it closes."""
        repeats = [run.now for run in runs if isinstance(run.now, RepeatedLine)]
        if not repeats or not all(run.now.parameters for run in runs):
            return
        kept = set.intersection(*map(_with_gradients, repeats))
        for run in runs:
            if _with_gradients(run.now) - kept:
                self._harmless.add(run.now.step, f"only {run.name} kept some gradients in")
            left = {name: t for name, t in (run.now.gradients or {}).items() if name in kept}
            run.now = replace(run.now, gradients=left or None)

    def objection(self) -> str | None:
        if self._is_one_file:
            return "COULD NOT RUN: these are one and the same file. Give the trace of each run"
        for name in self.sides:
            if name not in self._states or self._states[name].is_at_start:
                return f"COULD NOT RUN: {name} has no steps. See why that run stopped"
        if self._has_other_names:
            return "COULD NOT RUN: the traces have no parameter in common. Use the same names"
        if self._cut_short:
            return f"{INCOMPLETE} a part of the run is missing"
        return super().objection()

    def limits(self) -> list[str]:
        resumed = [f"resumed after step {self._start}"] if self._start else []
        cut_short = [f"{name} ends in half a line" for name in self._cut_short]
        return [*super().limits(), *resumed, *cut_short]

    def paragraphs(self) -> list[str]:
        return [one_line(self.warning), *super().paragraphs()]

    def fields(self) -> dict[str, Any]:
        return {
            "steps": self.steps,
            "divergence": self.divergence,
            "only_one_side_has": self._one_sided.remarks(),
        }


def _ask_for_detail(found: Divergence, runs: list[RunState]) -> None:
    if found.part in OF_THE_PASSES and not found.detail:
        lacking = " and ".join(run.name for run in runs if not run.now.detail)
        found.detail = (
            f"To see the first operator that differs, call recorder.detail({found.step}) before "
            f"the loop, and record {lacking} again. In Java, that needs an ExportedModel."
        )


def _with_gradients(line: Line) -> set[str]:
    return {name for name, gradient in (line.gradients or {}).items() if gradient.norm}
