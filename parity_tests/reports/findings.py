"""What a check has found, as plain data."""

from collections.abc import Iterable
from typing import Literal, get_args

import msgspec

# The worst first, in both.
Status = Literal["failed", "could not run", "known", "left out", "passed"]
Harm = Literal[
    "weights", "scale", "gradients", "output", "autocast", "saved state", "expectation",
    "rejection", "breakdown",
]  # fmt: skip
Kind = Literal["divergence", "breakdown"]


class Row(msgspec.Struct, frozen=True):
    field: str
    values: list[str]


class Finding(msgspec.Struct, frozen=True):
    """A divergence, or a port that broke down."""

    kind: Kind
    subject: str
    headline: str
    cause: str  # for a divergence, the case that is about it
    harm: Harm
    calls: list[str]
    program: list[str]  # each op as the protocol writes it
    replay_file: str
    again: str
    rule: str
    columns: list[str]
    rows: list[Row]
    notes: list[str]
    is_typical: bool  # of its cause, and not a detour to it

    def table(self) -> list[list[str]]:
        return [["", *self.columns], *([row.field, *row.values] for row in self.rows)]


class Outcome(msgspec.Struct, frozen=True):
    """How one case or one part of a search went."""

    name: str
    area: str
    status: Status
    compared: int = 0
    findings: list[Finding] = []
    reason: str = ""
    is_pinned: bool = False
    met_known: int = 0  # random programs that differ only for a known cause


class Fault(msgspec.Struct, frozen=True):
    """All findings with one cause."""

    shortest: Finding  # of the most harmful
    seen_in: list[str]


def status_of(findings: list[Finding]) -> Status:
    if any(finding.kind == "divergence" for finding in findings):
        return "failed"
    return "could not run" if findings else "passed"


def merged(of_each_port: Iterable[Outcome]) -> Outcome:
    outcomes = list(of_each_port)
    return msgspec.structs.replace(
        min(outcomes, key=lambda outcome: get_args(Status).index(outcome.status)),
        compared=min(outcome.compared for outcome in outcomes),
        findings=[finding for outcome in outcomes for finding in outcome.findings],
    )


def faults_in(outcomes: Iterable[Outcome]) -> list[Fault]:
    """The most harmful first, and then those that the most cases meet."""
    groups: dict[tuple[str, str], list[tuple[Finding, str]]] = {}
    for outcome in outcomes:
        for finding in outcome.findings:
            groups.setdefault((finding.subject, finding.cause), []).append((finding, outcome.name))
    faults = [
        Fault(
            min((f for f, _ in group), key=lambda f: (not f.is_typical, _rank(f))),
            sorted({name for _, name in group}),
        )
        for group in groups.values()
    ]
    return sorted(faults, key=lambda f: (_rank(f.shortest)[0], -len(f.seen_in), _rank(f.shortest)))


def _rank(finding: Finding) -> tuple[int, int, int, str]:
    text = "".join(finding.calls)
    return get_args(Harm).index(finding.harm), len(finding.calls), len(text), text
