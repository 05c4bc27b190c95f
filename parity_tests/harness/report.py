"""The verdict and the faults behind it, as text."""

from collections import Counter
from collections.abc import Sequence
from textwrap import indent

import msgspec

from parity_tests.harness.findings import Fault, Finding, Outcome, Status, faults_in

PARITY, DIVERGENCE, COULD_NOT_RUN = 0, 1, 2
STATUSES: tuple[Status, ...] = ("passed", "failed", "known", "could not run", "left out")
_MOST_CALLS = 30
_MOST_NAMES = 6


class Setting(msgspec.Struct, frozen=True):
    """Who was compared, and on what."""

    subjects: list[str]
    torch: str
    versions: dict[str, str]
    not_offered: list[str]
    limits: list[str]  # whatever else narrows the verdict
    seed: int


class Report:
    def __init__(self, setting: Setting, outcomes: Sequence[Outcome]) -> None:
        self.setting = setting
        self.outcomes = sorted(outcomes, key=lambda o: (o.area == "search", o.area, o.name))
        self.faults = faults_in(self.outcomes)
        self.compared = sum(outcome.compared for outcome in outcomes)
        self._counts = Counter(outcome.status for outcome in outcomes)

    @property
    def exit_status(self) -> int:
        if self._counts["failed"]:
            return DIVERGENCE
        return (
            COULD_NOT_RUN if self._counts["could not run"] or not self._counts["passed"] else PARITY
        )

    @property
    def remarks(self) -> list[str]:
        """What went wrong without being a subject's fault, each reason once."""
        return list(
            dict.fromkeys(
                o.reason
                for o in self.outcomes
                if o.reason and o.status in ("failed", "could not run")
            )
        )

    @property
    def verdict(self) -> str:
        setting, oracle = self.setting, f"torch {self.setting.torch}"
        divergences = [f.shortest for f in self.faults if f.shortest.kind == "divergence"]
        if divergences:
            wrong = " and ".join(sorted({finding.subject for finding in divergences}))
            core = f"NO PARITY: {count(len(divergences), 'divergence')} from {oracle}, in {wrong}"
        elif self.exit_status == DIVERGENCE:
            core = f"FAILED: {count(self._counts['failed'], 'check')}, as said above"
        elif self._counts["could not run"]:
            core = "COULD NOT RUN: not every check could be made"
        elif self.exit_status == COULD_NOT_RUN:
            core = "COULD NOT RUN: nothing passed or failed"
        else:
            core = f"PARITY: {' and '.join(setting.subjects)} with {oracle}"
        limits = [f"{self.compared:,} ops compared", *setting.limits]
        if self._counts["known"]:
            limits.append(f"apart from {count(self._counts['known'], 'known failure')}")
        if setting.not_offered:
            limits.append(f"not offered: {', '.join(setting.not_offered)}")
        return f"{core} ({'; '.join(limits)})"

    def as_json(self) -> bytes:
        faults = [
            msgspec.to_builtins(fault.shortest)
            | {
                "program": [msgspec.Raw(op) for op in fault.shortest.program],
                "seen_in": fault.seen_in,
            }
            for fault in self.faults
        ]
        cases = [
            {"name": o.name, "area": o.area, "status": o.status, "reason": o.reason}
            for o in self.outcomes
        ]
        report = {
            "format": "amp-parity-report",
            "version": 1,
            "verdict": self.verdict,
            "exit_status": self.exit_status,
            "compared": self.compared,
            **msgspec.to_builtins(self.setting),
            "faults": faults,
            "cases": cases,
        }
        return msgspec.json.format(msgspec.json.encode(report)) + b"\n"

    def area_rows(self) -> list[list[str]]:
        areas: dict[str, Counter[Status]] = {}
        for outcome in self.outcomes:
            areas.setdefault(outcome.area, Counter())[outcome.status] += 1
        return [["", *STATUSES]] + [
            [area, *(str(counts[status] or "-") for status in STATUSES)]
            for area, counts in areas.items()
        ]

    def text(self) -> str:
        parts = [
            *map(fault_text, self.faults),
            *self.remarks,
            table(self.area_rows()),
            self.verdict,
        ]
        return "\n\n".join(map(printable, parts))


def fault_text(fault: Fault) -> str:
    names = fault.seen_in[:_MOST_NAMES]
    more = len(fault.seen_in) - len(names)
    seen = f"Seen in: {', '.join(names)}{f' and {more} more' if more else ''}"
    return f"{finding_text(fault.shortest)}\n    {seen}"


def finding_text(finding: Finding) -> str:
    width = len(str(len(finding.calls)))
    calls = [f"{number:>{width}}  {call}" for number, call in enumerate(finding.calls, 1)]
    if len(calls) > _MOST_CALLS:
        calls[5:-20] = ["...  the replay file has all calls"]
    blocks = ["\n".join(calls)]
    if finding.rows:
        blocks.append(table(finding.table()))
    if finding.notes:
        blocks.append("\n".join(finding.notes))
    blocks.append(
        "\n".join(filter(None, [finding.rule, finding.again and f"Again: {finding.again}"]))
    )
    return printable("\n\n".join([finding.headline, *(indent(block, "    ") for block in blocks)]))


def table(rows: Sequence[Sequence[str]]) -> str:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    lines = ("   ".join(map(str.ljust, row, widths)).rstrip() for row in rows)
    return "\n".join(lines)


def count(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def printable(text: str) -> str:
    """A subject's text must not drive the terminal."""
    return "".join(c if c.isprintable() or c in "\n\t" else repr(c)[1:-1] for c in text)
