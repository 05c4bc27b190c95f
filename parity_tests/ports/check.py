"""`check`: the one way to a verdict."""

import logging
import time
from collections.abc import Iterable
from os import PathLike
from typing import Literal

from parity_tests.cases import Case
from parity_tests.errors import CouldNotRun
from parity_tests.ports.explain.profile_hint import advice_on_profiles
from parity_tests.ports.findings import merged
from parity_tests.ports.grade.grading import Grader
from parity_tests.ports.grade.known import KnownFailures
from parity_tests.ports.plan.oracles import Standard
from parity_tests.ports.plan.scope import Scope
from parity_tests.ports.plan.selection import selector
from parity_tests.ports.report import Report
from parity_tests.ports.run.results import gather, seconds_by_name
from parity_tests.ports.run.workers import open_lanes
from parity_tests.ports.search.parts import DEFAULT_EXAMPLES, parts
from parity_tests.ports.subjects.port import Port
from parity_tests.ports.subjects.subject import ANSWER_SECONDS

log = logging.getLogger("amp-parity")


def check(
    port: Port | None = None,
    *,
    oracle: Port | type | None = None,
    profile: str | None = None,
    cases: Iterable[Case] | None = None,
    known: KnownFailures | str | PathLike[str] | None = None,
    seed: int = 0,
    examples: int | None = None,
    level: Literal["core", "misuse"] = "misuse",
    keyword: str = "",
    device: Literal["cpu", "cuda"] = "cpu",
    timeout: float = ANSWER_SECONDS,
    jobs: int = 1,
) -> Report:
    """Compares a port with an oracle after every call, bit for bit.

    By default the port is our own two, the oracle is torch, and all our cases and searches run.
    The oracle may also be another port, or a `Schedule` class. With `cases`, only those run, unless
    `examples` asks for the searches too. `known` is a known-failures file. The other arguments are
    the flags of `amp-parity check`.

    Raises `CouldNotRun` if nothing can be compared.
    """
    if level not in ("core", "misuse") or device not in ("cpu", "cuda") or jobs < 1:
        raise ValueError("level is core or misuse, device is cpu or cuda, and jobs at least 1.")
    if not isinstance(known, KnownFailures):
        known = KnownFailures() if known is None else KnownFailures.read(known)
    if examples is None:
        examples = DEFAULT_EXAMPLES if cases is None else 0
    standard = Standard.of(oracle, profile)
    given = [*standard.cases(device), *known.own_cases()] if cases is None else list(cases)
    if len({case.name for case in given}) < len(given):
        raise ValueError("Two cases have the same name. Give each its own.")
    known = known.for_cases(given)
    selects = selector(keyword)
    chosen = list(filter(selects, given))
    searches = list(filter(selects, parts(examples, seed)))
    if not chosen and not searches:
        raise CouldNotRun(f"No verdict: {'-k matches' if keyword else 'there is'} no case.")
    # Listed cases run even if they were not chosen, since they say what else may pass as known.
    listed = [case for case in known.cases([*standard.own_cases, *given]) if case not in chosen]

    port, start = port or standard.bundled_ports(), time.monotonic()
    with open_lanes(port, standard.oracle, device, timeout, jobs) as lanes:
        scope = Scope(lanes.first, standard, level, device)
        chosen, listed = (list(map(scope.fitted, group)) for group in (chosen, listed))
        setting = scope.setting(seed, examples, keyword, chosen)
        log.info(setting.header())
        gathered = gather(lanes, scope, [*chosen, *listed], searches)
        graders = [Grader(evidence, known, scope, lanes.first) for evidence in gathered]
        outcomes = [merged(grader.case(case) for grader in graders) for case in chosen]
        outcomes += (merged(grader.search(part) for grader in graders) for part in searches)
        beside = (merged(grader.case(case) for grader in graders) for case in listed)
        outcomes += (outcome for outcome in beside if outcome.status in ("failed", "could not run"))
        pinned = known.renewed(e for grader in graders for e in grader.pinned([*chosen, *listed]))
        report = Report(setting, outcomes, pinned, scope.is_torch_itself)
        if cases is None and any(fault.shortest.harm == "scale" for fault in report.faults):
            report.advice = advice_on_profiles(lanes.first, scope)
    report.seconds, report.seconds_of = time.monotonic() - start, seconds_by_name(gathered)
    return report
