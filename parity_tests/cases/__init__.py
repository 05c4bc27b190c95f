"""Named scenarios, as data. Known-failure files hold their names, so a name never changes."""

from dataclasses import replace

from parity_tests.cases import (
    arithmetic,
    gradients,
    misuse,
    optimizers,
    regions,
    reports,
    skips,
    state,
    updates,
    weight_cache,
)
from parity_tests.cases.case import Case
from parity_tests.cases.situation import Situation

__all__ = ["CASES", "Case", "case_about"]

_AREAS = {
    "skips": skips.CASES,
    "updates": updates.CASES,
    "arithmetic": arithmetic.CASES,
    "gradients": gradients.CASES,
    "optimizers": optimizers.CASES,
    "state": state.CASES,
    "misuse": misuse.CASES,
    "regions": regions.CASES,
    "weight cache": weight_cache.CASES,
    "user reports": reports.CASES,
}
CASES = [replace(case, area=area) for area, cases in _AREAS.items() for case in cases]


def case_about(situation: Situation) -> Case:
    """The first case that is chiefly about it. Its rule is the one that a report quotes."""
    return next(case for case in CASES if case.about[0] is situation)
