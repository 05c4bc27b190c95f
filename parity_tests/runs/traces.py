"""Compares two traces, as they are read."""

from collections import Counter
from collections.abc import Iterator
from heapq import merge
from itertools import groupby
from pathlib import Path

from parity_tests.errors import COULD_NOT_RUN, DIVERGENCE, PARITY
from parity_tests.protocol import wire
from parity_tests.reports.text import count, one_line, table
from parity_tests.runs.course import Course
from parity_tests.runs.divergence import Divergence, Run
from parity_tests.runs.trace import Step, Trace

_MOST_NAMED = 8


class Traces(Course):
    def __init__(self, first: Path, second: Path) -> None:
        names = [str(first), f"{second}{' (again)' * (first == second)}"]
        super().__init__(names, ["loss"])
        traces = [Trace(first), Trace(second)]
        self._is_one_file = first.samefile(second)
        self._has_common_weights = False
        self._without_steps = list(names)
        # What only one side has: how often, and at which step first.
        self._lone: Counter[tuple[str, str]] = Counter()
        self._lone_from: dict[tuple[str, str], int] = {}
        runs = [Run(name, t.header, Step(0)) for name, t in zip(names, traces, strict=True)]
        for _, group in groupby(merge(*map(_keyed, traces, (0, 1))), lambda item: item[0]):
            present = []
            for _, side, step in group:
                runs[side].take(step)
                present.append(runs[side])
                if step.losses is not None and names[side] in self._without_steps:
                    self._without_steps.remove(names[side])
            self._take(present)
        cut = (f"{trace.path} ends in half a line." for trace in traces if trace.is_cut_short)
        self.warning = " ".join(cut)

    def _take(self, runs: list[Run]) -> None:
        if len(runs) == 1:
            self._note_lone(runs[0], "a step")
            return
        self.compare(*runs)
        if any(run.now.losses is None for run in runs):
            return
        self._has_common_weights |= bool(
            {*(runs[0].now.parameters or ())} & {*(runs[1].now.parameters or ())}
        )
        for run, other in (runs, runs[::-1]):
            for what in _only_in(run.now, other.now):
                self._note_lone(run, what)
        self.note(runs)
        self.phases += (
            f"loss {n + 1}" for n in range(len(self.phases), len(runs[0].now.losses or ()))
        )

    def _note_lone(self, run: Run, what: str) -> None:
        key = run.name, what
        if key not in self._lone and len(self._lone) >= _MOST_NAMED:
            key = run.name, "more"
        self._lone[key] += 1
        self._lone_from.setdefault(key, run.now.step)

    @property
    def divergence(self) -> Divergence | None:
        return list(self.sides.values())[1].divergence

    @property
    def exit_status(self) -> int:
        word = self.verdict.partition(":")[0]
        return {"PARITY": PARITY, "NO PARITY": DIVERGENCE}.get(word, COULD_NOT_RUN)

    @property
    def verdict(self) -> str:
        first, second = self.sides
        if self._is_one_file:
            core = "COULD NOT RUN: these are one and the same file. Give the trace of each run"
        elif self._without_steps:
            core = f"COULD NOT RUN: {self._without_steps[0]} has no steps. See why that run stopped"
        elif not self._has_common_weights:
            core = (
                "COULD NOT RUN: the traces have no step with a parameter in common. "
                "Record the same steps, with the same names"
            )
        elif self.divergence:
            core = f"NO PARITY: {second} differs from {first} {self.divergence}"
        elif self.shows_nothing:
            core = "COULD NOT RUN: no step was taken on a finite loss, so the traces show nothing"
        elif self._lone:
            core = "INCOMPLETE: all that both traces have is identical, but one has more"
        else:
            when = (
                "every step"
                if self.steps_with_tensors == self.steps
                else count(self.steps_with_tensors, "step")
            )
            core = f"PARITY: {second} with {first}, in all {self.tensors} tensors after {when}"
        return one_line(f"{core} ({'; '.join([self.counts, *self._lone_words()])})")

    def rows(self) -> list[list[str]]:
        last = {name: side.history[-1] for name, side in self.sides.items() if side.history}
        return [["", "last loss", "scale"]] + [
            [one_line(name), " ".join(f"{loss:.6g}" for loss in point.losses), f"{point.scale:g}"]
            for name, point in last.items()
        ]

    def text(self) -> str:
        causes = self.causes if self.exit_status == DIVERGENCE else []
        lines = map(one_line, filter(None, [self.warning, *causes, self.verdict]))
        return "\n\n".join([table(self.rows()), *lines])

    def as_json(self) -> bytes:
        report = {
            "format": "amp-parity-comparison", "version": 1, "verdict": self.verdict,
            "exit_status": self.exit_status, "steps": self.steps, "divergence": self.divergence,
            "only_one_side_has": list(self._lone_words()),
        }  # fmt: skip
        return wire.encode(report) + b"\n"

    def _lone_words(self) -> Iterator[str]:
        for (name, what), times in self._lone.items():
            where = f"{count(times, 'step')}, from step {self._lone_from[name, what]}"
            if what == "a step":
                yield f"{name} has {where}, that the other lacks"
            else:
                yield f"only {name} has {what[:80]} in {where}"


def _keyed(trace: Trace, side: int) -> Iterator[tuple[int, int, Step]]:
    return ((step.step, side, step) for step in trace)


def _only_in(step: Step, other: Step) -> Iterator[str]:
    for part in ("parameters", "gradients", "buffers"):
        if getattr(step, part) and getattr(other, part) is None:
            yield f"the {part}"
    yield from (f"input {name}" for name in step.inputs if name not in other.inputs)
    yield from (name for name in step.tensors if name not in other.tensors)
