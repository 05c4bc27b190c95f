"""What a check compares, and the words for all that it does not."""

from collections.abc import Iterator, Sequence, Set
from dataclasses import dataclass
from textwrap import shorten

from parity_tests.cases import Case, cases_for
from parity_tests.cases.situation import (
    CHANGED_AFTER_TORCH_2_10,
    DEPENDS_ON_LIBTORCH,
    MISUSE,
    UNDEFINED_ON_CUDA,
    Situation,
)
from parity_tests.judge.lockstep import Lockstep
from parity_tests.protocol.features import Feature
from parity_tests.reports.report import Setting
from parity_tests.reports.text import count
from parity_tests.search.parts import DEFAULT_EXAMPLES, Part

_COLUMNS = ("expected", "pinned")  # in tables, beside the oracle's and the port's


@dataclass(frozen=True)
class Limit:
    situations: Set[Situation]
    words: str


class Scope:
    def __init__(self, lockstep: Lockstep, level: str, device: str) -> None:
        self._level, self._device = level, device
        self._oracle = oracle = lockstep.oracle.greeting
        self._ports = [port.greet() for port in lockstep.ports]
        self._is_torch = lockstep.oracle.subject.launch.is_ours
        self.oracle_title = f"torch {oracle.torch_version}" if self._is_torch else oracle.name
        self.names = {
            port: f"{said.name} (port)" if said.name in (oracle.name, *_COLUMNS) else said.name
            for port, said in zip(lockstep.ports, self._ports, strict=True)
        }
        self.offers = {f for f in Feature if all(f in s.offers for s in (oracle, *self._ports))}
        if device != "cpu":  # what operators do in a region is written down for the CPU only
            self.offers -= {Feature.PROBES, Feature.MODEL, Feature.WRAPPED_CALLS}
        self.left_out = {s: limit.words for limit in self._limits() for s in limit.situations}

    @property
    def has_our_expected_values(self) -> bool:
        """Those in our cases are torch's on the CPU. Elsewhere the oracle alone decides."""
        return self._is_torch and self._device == "cpu"

    @property
    def is_torch_itself(self) -> bool:
        parts = {Feature.SCALER, Feature.AUTOCAST} & self.offers
        return self._is_torch and all(parts <= set(port.borrowed) for port in self._ports)

    def why_left_out(self, item: Case | Part) -> str | None:
        if lacking := item.needs - self.offers:
            return f"not offered: {', '.join(sorted(lacking))}"
        if isinstance(item, Case) and item.device not in (None, self._device):
            return f"only for {item.device}"
        about = item.about if isinstance(item, Case) else ()
        return next((self.left_out[s] for s in about if s in self.left_out), None)

    def setting(self, seed: int, examples: int, keyword: str, cases: Sequence[Case]) -> Setting:
        has_ours = any(case.about for case in cases)
        # A user's own case runs whole.
        limits = [limit.words for limit in self._limits() if examples or has_ours]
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

    def _limits(self) -> Iterator[Limit]:
        if self._level == "core":
            yield Limit(MISUSE, "core rules only")
        if _differ(self._oracle.torch_version, "2.10"):
            yield Limit(CHANGED_AFTER_TORCH_2_10, "without the rules that changed after torch 2.10")
        versions = {port.torch_version for port in self._ports}
        if others := {v for v in versions if _differ(v, self._oracle.torch_version)}:
            words = f"without the rules that depend on libtorch, since it runs on {max(others)}"
            yield Limit(DEPENDS_ON_LIBTORCH, words)
        if self._device != "cpu":
            words = f"on {self._device}, without shared parameters and bfloat16 gradients"
            yield Limit(UNDEFINED_ON_CUDA, words)


def _differ(version: str, other: str) -> bool:
    are_known = version[:1].isdigit() and other[:1].isdigit()
    return are_known and version.split(".")[:2] != other.split(".")[:2]
