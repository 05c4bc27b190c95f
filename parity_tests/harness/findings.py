"""What a run has found, as plain data that can cross from an xdist worker into any report."""

from collections.abc import Iterable
from typing import Literal

import msgspec

Status = Literal["passed", "failed", "known", "could not run", "left out"]


class Row(msgspec.Struct, frozen=True):
    field: str
    values: list[str]


class Finding(msgspec.Struct, frozen=True):
    """A divergence, or a subject that broke down."""

    kind: Literal["divergence", "breakdown"]
    subject: str
    headline: str
    cause: str  # the case that is about it: findings that also share a replay file are one fault
    calls: list[str]
    program: list[str]  # each op as the protocol writes it
    replay_file: str
    again: str
    rule: str = ""
    columns: list[str] = []
    rows: list[Row] = []
    notes: list[str] = []

    def table(self) -> list[list[str]]:
        return [["", *self.columns], *([row.field, *row.values] for row in self.rows)]


class Outcome(msgspec.Struct, frozen=True):
    """How one named case or one part of a search went."""

    name: str
    area: str
    status: Status
    compared: int = 0
    findings: list[Finding] = []
    reason: str = ""


class Fault(msgspec.Struct, frozen=True):
    shortest: Finding
    seen_in: list[str]


def status_of(findings: list[Finding]) -> Status:
    if any(finding.kind == "divergence" for finding in findings):
        return "failed"
    return "could not run" if findings else "passed"


def faults_in(outcomes: Iterable[Outcome]) -> list[Fault]:
    """Findings grouped by cause, the shortest program first."""
    groups: dict[tuple[str, str, str], list[tuple[Finding, str]]] = {}
    for outcome in outcomes:
        for finding in outcome.findings if outcome.status != "known" else []:
            key = (finding.subject, finding.cause, finding.replay_file)
            groups.setdefault(key, []).append((finding, outcome.name))
    faults = [
        Fault(min((f for f, _ in group), key=_size), sorted({name for _, name in group}))
        for group in groups.values()
    ]
    return sorted(faults, key=lambda fault: _size(fault.shortest))


def _size(finding: Finding) -> tuple[object, ...]:
    text = "".join(finding.calls)
    return finding.kind == "breakdown", len(finding.calls), len(text), text, finding.subject
