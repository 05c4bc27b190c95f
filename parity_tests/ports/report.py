"""The verdict of a check, and the faults behind it."""

from collections import Counter
from collections.abc import Mapping, Sequence

import msgspec

from parity_tests.errors import COULD_NOT_RUN, DIVERGENCE, PARITY
from parity_tests.output.text import count, one_line, table
from parity_tests.ports.findings import Outcome, Status, faults_in
from parity_tests.ports.grade.known import KnownFailures
from parity_tests.ports.text import fault_text, summary

_STATUSES: tuple[Status, ...] = ("passed", "failed", "known", "could not run", "left out")


class Setting(msgspec.Struct, frozen=True):
    """Who was compared, and on what."""

    subjects: list[str]
    torch: str
    oracle: str
    versions: dict[str, str]
    not_offered: list[str]
    limits: list[str]  # whatever else narrows the verdict
    seed: int

    def header(self) -> str:
        versions = ", ".join(f"{key} {value}" for key, value in self.versions.items())
        who = f"{' and '.join(self.subjects)} against {self.oracle}"
        return one_line(f"amp-parity: {who}, seed {self.seed} ({versions})")


class Report:
    """What `check` returns. It is true only for parity.

    `require_parity`, `exit_status`, `verdict`, `text`, `as_json` and `pinned` are public.
    """

    def __init__(
        self,
        setting: Setting,
        outcomes: Sequence[Outcome],
        pinned: KnownFailures,
        is_torch_itself: bool = False,
    ) -> None:
        self.setting, self.pinned, self.is_torch_itself = setting, pinned, is_torch_itself
        self.outcomes = sorted(outcomes, key=lambda o: (o.area == "search", o.area, o.name))
        self.faults = faults_in(self.outcomes)
        self.advice = ""
        self.seconds = 0.0  # of the whole check
        self.seconds_of: Mapping[str, float] = {}  # the wait for the ports in each case and search
        self.compared = sum(outcome.compared for outcome in outcomes)
        self._counts = Counter(outcome.status for outcome in outcomes)

    def __bool__(self) -> bool:
        return self.exit_status == PARITY

    def __repr__(self) -> str:
        return f"<{self.verdict}>"

    def require_parity(self) -> None:
        """Raises AssertionError, with the whole report, unless the verdict is parity."""
        __tracebackhide__ = True
        if not self:
            raise AssertionError(f"\n{self.text()}")

    @property
    def exit_status(self) -> int:
        """0 for parity, 1 for a divergence, 2 if the check could not run or showed nothing."""
        if self._counts["failed"]:
            return DIVERGENCE
        return COULD_NOT_RUN if self._why_nothing_is_shown() else PARITY

    @property
    def verdict(self) -> str:
        """One line, which also names all that was not compared."""
        setting = self.setting
        divergences = [f.shortest for f in self.faults if f.shortest.kind == "divergence"]
        if divergences:
            wrong = " and ".join(sorted({finding.subject for finding in divergences}))
            found = count(len(divergences), "divergence")
            core = f"NO PARITY: {found} from {setting.oracle}, in {wrong}"
        elif self.exit_status == DIVERGENCE:
            core = f"FAILED: {count(self._counts['failed'], 'check')}, as said above"
        elif reason := self._why_nothing_is_shown():
            core = f"COULD NOT RUN: {reason}"
        else:
            core = f"PARITY: {' and '.join(setting.subjects)} with {setting.oracle}"
        limits = [f"{self.compared:,} ops compared", *setting.limits, *self._excuses()]
        if setting.not_offered:
            limits.append(f"not offered: {', '.join(setting.not_offered)}")
        return one_line(f"{core} ({'; '.join(limits)})")

    def text(self, *, replayable: bool = False) -> str:
        """A line for each cause, each cause in full, and the verdict."""
        parts = [
            "\n".join(f"{number}. {line}" for number, line in enumerate(self.summaries, 1)),
            *(fault_text(fault, replayable=replayable) for fault in self.faults),
            *map(one_line, self.remarks),
            table(self.area_rows()),
            self.verdict,
        ]
        return "\n\n".join(filter(None, parts))

    def as_json(self) -> bytes:
        """What `--json` writes."""
        faults = [
            {k: v for k, v in msgspec.to_builtins(fault.shortest).items() if k != "is_typical"}
            | {
                "program": [msgspec.Raw(op) for op in fault.shortest.program],
                "seen_in": fault.seen_in,
                "operators": fault.operators,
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
            "advice": self.advice,
            "faults": faults,
            "cases": cases,
        }
        return msgspec.json.format(msgspec.json.encode(report)) + b"\n"

    @property
    def can_be_pinned(self) -> bool:
        broke_down = any(fault.shortest.kind == "breakdown" for fault in self.faults)
        return self.exit_status != COULD_NOT_RUN and not broke_down

    @property
    def summaries(self) -> list[str]:
        return [summary(fault.shortest) for fault in self.faults]

    @property
    def remarks(self) -> list[str]:
        """What there is to say beside the faults, each thing once."""
        said = (o for o in self.outcomes if o.status in ("failed", "could not run", "passed"))
        return list(filter(None, dict.fromkeys([*(o.reason for o in said), self.advice])))

    def area_rows(self) -> list[list[str]]:
        areas: dict[str, Counter[Status]] = {}
        for outcome in self.outcomes:
            areas.setdefault(outcome.area, Counter())[outcome.status] += 1
        return [["", *_STATUSES]] + [
            [area, *(str(counts[status] or "-") for status in _STATUSES)]
            for area, counts in areas.items()
        ]

    def _why_nothing_is_shown(self) -> str | None:
        if self._counts["could not run"]:
            return "not every check could be made"
        if not any(outcome.status == "passed" or outcome.is_pinned for outcome in self.outcomes):
            return "nothing passed or failed"
        if self.is_torch_itself:
            return (
                "this compares torch with itself. Export your own class as GradScaler or autocast"
            )
        return None

    def _excuses(self) -> list[str]:
        known = [outcome for outcome in self.outcomes if outcome.status == "known"]
        excuses = [f"apart from {count(len(known), 'known failure')}"] if known else []
        if loose := sum(not outcome.is_pinned for outcome in known):
            excuses.append(f"{loose} not pinned, so they can change unseen: pin them with {_PIN}")
        excuses += (outcome.caveat for outcome in self.outcomes if outcome.caveat)
        if met := sum(outcome.met_known for outcome in self.outcomes):
            excuses.append(f"{count(met, 'random program')} compared only up to a known difference")
        return excuses


_PIN = "--write-known-failures FILE"
