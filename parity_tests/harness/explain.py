"""Turns a trial that went wrong into a finding: the cause, the rule and the values side by side."""

import shlex
from collections.abc import Sequence
from dataclasses import dataclass

from parity_tests.cases import Case
from parity_tests.cases.situation import Situation
from parity_tests.harness import notation
from parity_tests.harness.comparison import leaves
from parity_tests.harness.findings import Finding, Row
from parity_tests.harness.lockstep import Trial
from parity_tests.harness.subject import Subject, describe_tail
from parity_tests.protocol import ops, wire
from parity_tests.protocol.answers import Observation
from parity_tests.protocol.features import needs_of

REPLAY_FOLDER = ".amp-parity"
_MOST_ROWS = 6


def cause_of(situations: Sequence[set[Situation]]) -> Situation:
    return max(set().union(*situations), default=Situation.CONSTRUCTION)


@dataclass(frozen=True)
class Explainer:
    oracle: Subject
    columns: Sequence[Subject]

    def divergence(self, trial: Trial, subject: Subject, about: Case) -> Finding:
        difference = trial.differences[subject]
        index, field = difference.index, difference.field
        program, want = trial.program[: index + 1], trial.expected[index]
        seen = {self.oracle: want} | self._last_observations(program)
        got = seen.get(subject, want)
        rows = _rows(difference.fields, want, got, list(seen.values()))
        notes = [f"{column.name}: {said.message}" for column, said in seen.items() if said.message]
        if not rows:
            notes.append(
                f"It differed in {field}, but not when run again: "
                "the port keeps state from one program to the next, or is not deterministic."
            )
        oracle = f"torch {torch_version(self.oracle)}"
        return Finding(
            "divergence",
            subject.name,
            f"{subject.name} differs from {oracle} after call {index + 1}",
            about.name,
            *_reproduction(
                program, about.name if field == "scale" else f"{about.name}.{field}", subject
            ),
            rule=about.rule,
            columns=[column.name for column in seen],
            rows=rows,
            notes=notes,
        )

    def breakdown(self, trial: Trial, subject: Subject) -> Finding:
        run = trial.breakdowns[subject]
        index = min(len(run.observations), len(trial.program) - 1)
        program = trial.program[: index + 1]
        call = notation.call(program[-1])
        return Finding(
            "breakdown",
            subject.name,
            f"{subject.name} {run.trouble}, on call {index + 1}: {call}",
            f"breakdown-on-{program[-1].kind}" if run.was_asked else "given-up",
            *_reproduction(program, f"breakdown-on-{program[-1].kind}", subject),
            notes=describe_tail(run.tail).strip().splitlines(),
        )

    def _last_observations(self, program: ops.Program) -> dict[Subject, Observation]:
        for column in self.columns:
            if not column.offers:
                column.greet()
        able = [c for c in self.columns if needs_of(program) <= c.offers]
        runs = {column: column.run([program])[0] for column in able}
        return {column: run.observations[-1] for column, run in runs.items() if not run.trouble}


def torch_version(oracle: Subject) -> str:
    return oracle.versions["torch"].partition("+")[0]


def is_other_torch(oracle: Subject) -> bool:
    return not torch_version(oracle).startswith("2.10.")


def _reproduction(
    program: ops.Program, name: str, subject: Subject
) -> tuple[list[str], list[str], str, str]:
    suffix = f".{subject.name.lower()}" if subject.launch.is_ours else ""
    file = f"{REPLAY_FOLDER}/{name}{suffix}.json"
    device = [] if subject.launch.device == "cpu" else ["--device", subject.launch.device]
    return (
        [notation.call(op) for op in program],
        [wire.encode(op).decode() for op in program],
        file,
        shlex.join(["amp-parity", "replay", file, *subject.launch.flags, *device]),
    )


def _rows(
    fields: Sequence[str], want: Observation, got: Observation, columns: list[Observation]
) -> list[Row]:
    def values(observation: Observation) -> dict[str, str]:
        return {path: text for field in fields for path, text in leaves(observation, field)}

    right, wrong = values(want), values(got)
    paths = [path for path in right | wrong if right.get(path) != wrong.get(path)]
    if "scale" in paths and "state.scale" in paths:
        paths.remove("state.scale")
    tables = [values(observation) for observation in columns]
    return [
        Row(path, [_shown(table.get(path), right.get(path)) for table in tables])
        for path in paths[:_MOST_ROWS]
    ]


def _shown(value: str | None, right: str | None) -> str:
    if value is None:
        return "absent"
    return value if value == right else notation.with_bits(value)
