"""What a check has found, as plain data."""

from collections.abc import Iterable
from typing import Literal, get_args

import msgspec

# The worst first, in both.
Status = Literal["failed", "could not run", "known", "left out", "passed"]
Harm = Literal[
    "weights", "optimizer", "scale", "leak", "gradients", "loss", "output", "autocast",
    "saved state", "expectation", "rejection", "breakdown",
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
    deed: str  # what the port did, after its name; empty if no values are shown
    cause: str  # for a divergence, the case that is about it
    harm: Harm
    calls: list[str]
    program: list[str]  # each op as the protocol writes it
    replay_file: str
    again: str
    rule: str
    whose_rule: str  # its label, lest it be read as a description of the port
    columns: list[str]
    rows: list[Row]
    notes: list[str]
    is_typical: bool  # of its cause, and not a detour to it

    @property
    def labelled_rule(self) -> str:
        return f"{self.whose_rule}: {self.rule}" if self.whose_rule else self.rule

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
    caveat: str = ""  # for the verdict
    met_known: int = 0  # random programs that differ only for a known cause


class Fault(msgspec.Struct, frozen=True):
    """All findings with one cause."""

    shortest: Finding  # of the most harmful
    seen_in: list[str]
    operators: list[str]  # all that it was seen at, if it is about those


def status_of(findings: list[Finding]) -> Status:
    if any(finding.kind == "divergence" for finding in findings):
        return "failed"
    return "could not run" if findings else "passed"


def merged(of_each_port: Iterable[Outcome]) -> Outcome:
    outcomes = list(of_each_port)
    return msgspec.structs.replace(
        min(outcomes, key=lambda o: (get_args(Status).index(o.status), not o.reason)),
        compared=min(outcome.compared for outcome in outcomes),
        findings=[finding for outcome in outcomes for finding in outcome.findings],
    )


def faults_in(outcomes: Iterable[Outcome]) -> list[Fault]:
    """The most harmful first, and then those that the most cases meet."""
    groups: dict[tuple[str, str], list[tuple[Finding, str]]] = {}
    for outcome in outcomes:
        for finding in outcome.findings:
            groups.setdefault((finding.subject, finding.cause), []).append((finding, outcome.name))
    faults = sorted(map(_fault, groups.values()), key=lambda fault: _rank(fault.shortest))
    return sorted(faults, key=lambda fault: (_rank(fault.shortest)[0], -len(fault.seen_in)))


def _fault(group: list[tuple[Finding, str]]) -> Fault:
    findings = [finding for finding, _ in group]
    at_operators = (f for f in findings if f.program and '"run_operator"' in f.program[-1])
    return Fault(
        min(findings, key=lambda finding: (not finding.is_typical, _rank(finding))),
        sorted({name for _, name in group}),
        sorted({finding.calls[-1].partition("(")[0] for finding in at_operators}),
    )


def _rank(finding: Finding) -> tuple[int, int, int, str]:
    text = "".join(finding.calls)
    return get_args(Harm).index(finding.harm), len(finding.calls), len(text), text
