"""What a check compares, and the words for all that it does not."""

from collections.abc import Iterator, Sequence, Set
from dataclasses import dataclass, replace
from textwrap import shorten

from parity_tests.cases import Case, cases_for
from parity_tests.cases.situation import (
    CHANGED_AFTER_TORCH_2_10,
    DEPENDS_ON_LIBTORCH,
    MISUSE,
    OF_THE_SCHEDULE,
    UNDEFINED_ON_CUDA,
    Situation,
)
from parity_tests.errors import CouldNotRun
from parity_tests.output.text import count
from parity_tests.ports.plan.oracles import Standard
from parity_tests.ports.plan.settings import Fit
from parity_tests.ports.report import Setting
from parity_tests.ports.run.lockstep import Lockstep
from parity_tests.ports.search.parts import DEFAULT_EXAMPLES, Part
from parity_tests.protocol import ops
from parity_tests.protocol.features import WITH_AUTOCAST, Feature
from parity_tests.protocol.profiles import name_of
from python_ref.state.schedules import Torch

_COLUMNS = ("expected", "pinned")  # in tables, beside the oracle's and the port's


@dataclass(frozen=True)
class Limit:
    situations: Set[Situation]
    words: str


class Scope:
    def __init__(self, lockstep: Lockstep, standard: Standard, level: str, device: str) -> None:
        self.standard, self._level, self._device = standard, level, device
        self._oracle = oracle = lockstep.oracle.greeting
        self._ports = list(lockstep.greetings.values())
        self._is_torch = lockstep.oracle.subject.launch.is_ours
        name = f"torch {oracle.torch_version}" if self._is_torch else oracle.name
        self.oracle_title = standard.title or name
        self.names = {
            port: f"{said.name} (port)" if said.name in (oracle.name, *_COLUMNS) else said.name
            for port, said in zip(lockstep.ports, self._ports, strict=True)
        }
        if oracle.is_schedule or oracle.lacks:
            raise CouldNotRun(
                f"{oracle.name} is only part of a scaler, so it cannot be the oracle as a Port. "
                "Pass a Schedule class itself."
            )
        self.is_schedule = any(port.is_schedule for port in self._ports)
        self.fit = Fit.of(standard.profile, (lack for port in self._ports for lack in port.lacks))
        if self.is_schedule:  # it is given all its settings
            self.fit = replace(self.fit, has_defaults=True)
        self.offers = self._offers()
        if not standard.has_torchs_schedule and Feature.SCALER not in self.offers:
            raise CouldNotRun(f"{self.oracle_title} is a rule for scalers, and this port has none.")
        self.left_out = {s: limit.words for limit in self._limits() for s in limit.situations}

    @property
    def has_our_expected_values(self) -> bool:
        """Those in our cases are torch's on the CPU. Elsewhere the oracle alone decides."""
        return self._is_torch and self._device == "cpu"

    @property
    def is_torch_itself(self) -> bool:
        parts = {Feature.SCALER, Feature.AUTOCAST} & self.offers
        return self._is_torch and all(parts <= set(port.borrowed) for port in self._ports)

    @property
    def whose_rule(self) -> str:
        """The rules of our cases are worded for the CPU, and a profile has torch's as its own."""
        is_torchs = self.standard.has_torchs_schedule
        whose = "torch's rule" if is_torchs else f"The rule of {self.oracle_title}"
        return whose if self._device == "cpu" else f"{whose} on the CPU"

    def fitted(self, case: Case) -> Case:
        """A user's own case is never changed."""
        if not case.about:
            return case
        program = self.fit(case.program)
        teaches = self.standard.has_torchs_schedule or case.area == "profile"
        holds = teaches or not case.expectations
        return case if holds and self.fit.keeps(case.program) else case.with_program(program)

    @property
    def torch_version(self) -> str:
        return self._oracle.torch_version or "2.10.0"

    def can_run(self, program: ops.Program) -> bool:
        return ops.needs_of(program) <= self.offers and self.fit.keeps(program)

    def why_left_out(self, item: Case | Part) -> str | None:
        if lacking := item.needs - self.offers:
            return f"not offered: {', '.join(sorted(lacking))}"
        if not isinstance(item, Case):
            return None
        if item.device not in (None, self._device):
            return f"only for {item.device}"
        if not item.holds_in(self.torch_version):
            return "for another version of torch"
        if not item.about and not self.fit.keeps(item.program):
            return f"outside this check: {'; '.join(self.fit.limits()) or 'no default settings'}"
        is_more = Feature.AUTOCAST in item.needs or not OF_THE_SCHEDULE.issuperset(item.about)
        if not item.about:  # the oracle would meet such an expectation in the port's place
            is_more |= any(e.values.keys() - {"scale", "rejected"} for _, e in item.expectations)
        if self.is_schedule and Feature.SCALER in item.needs and is_more:
            return "more than a schedule"
        return next((self.left_out[s] for s in item.about if s in self.left_out), None)

    def setting(self, seed: int, examples: int, keyword: str, cases: Sequence[Case]) -> Setting:
        has_ours = any(case.about for case in cases)
        # A user's own case runs whole.
        limits = [limit.words for limit in self._limits() if examples or has_ours]
        limits += self.fit.limits()
        if self.is_schedule:
            limits.insert(0, "only its schedule, and not how it unscales or skips")
        elif otherwise := self.standard.profile.otherwise:
            name = name_of(self.standard.profile)
            limits.append(f"as torch beyond the schedule, though {name} itself {otherwise}")
        if keyword:
            limits.append(f"only -k {shorten(keyword, 200)}")
        elif len(cases) < len(cases_for(self._device)) or not has_ours:
            limits.append(f"only {count(len(cases), 'case')}")
        if examples < DEFAULT_EXAMPLES:
            limits.append(
                f"{count(examples, 'example')} a search" if examples else "no random search"
            )
        for port in self._ports:
            limits += (f"its {part} is torch's own class" for part in port.borrowed)
            limits += (f"not compared: {what}" for what in port.unseen)
        return Setting(
            list(self.names.values()),
            self._oracle.torch_version,
            self.oracle_title,
            self._ports[-1].versions | self._oracle.versions,
            [feature.value for feature in Feature if feature not in self.offers],
            limits,
            seed,
        )

    def _offers(self) -> set[Feature]:
        offers = self._oracle.features.intersection(*(port.features for port in self._ports))
        if self.is_schedule:  # the oracle does the rest of each iteration for it
            kept = WITH_AUTOCAST | {Feature.SCALERS, Feature.SURROUNDINGS}
            offers = offers & kept | {Feature.SCALER}
        if not isinstance(self.standard.profile, Torch):  # each package has its own
            offers -= {Feature.STATE, Feature.SETTERS, Feature.MANUAL_UPDATE, Feature.DEFAULTS}
        if self.fit.step_updates:
            offers -= {Feature.MANUAL_UPDATE}
        if self.fit.factors == "2 and 0.5":
            offers -= {Feature.SETTERS}
        if self._device != "cpu":  # what operators do in a region is written down for the CPU only
            offers -= {Feature.PROBES, Feature.MODEL, Feature.WRAPPED_CALLS}
        return offers

    def _limits(self) -> Iterator[Limit]:
        if self.fit.step_updates:  # if that step throws, only the oracle goes on to its update
            yield Limit({Situation.UPDATE_WITHOUT_STEP}, "no update before every step is made")
        if self._level == "core":
            yield Limit(MISUSE, "core rules only")
        versions = {port.torch_version for port in self._ports}
        # A port follows the version that it runs on, and the first if it runs on none.
        forms = {_form_of(version) for version in (self._oracle.torch_version, *versions)}
        if len(forms) > 1 or None in forms:
            yield Limit(CHANGED_AFTER_TORCH_2_10, "without the rules that changed after torch 2.10")
        if others := {v for v in versions if _differ(v, self._oracle.torch_version)}:
            words = f"without the rules that depend on libtorch, since it runs on {max(others)}"
            yield Limit(DEPENDS_ON_LIBTORCH, words)
        if self._device != "cpu":
            words = f"on {self._device}, without shared parameters and bfloat16 gradients"
            yield Limit(UNDEFINED_ON_CUDA, words)


def _form_of(version: str) -> str | None:
    """None for the versions between, on which the rules have not been measured."""
    if version.startswith(("2.11.", "2.12.")):
        return None
    return "later" if _differ(version, "2.10") else "2.10"


def _differ(version: str, other: str) -> bool:
    are_known = version[:1].isdigit() and other[:1].isdigit()
    return are_known and version.split(".")[:2] != other.split(".")[:2]
