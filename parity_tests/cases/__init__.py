"""Named scenarios, as data. Known-failure files name them and number their calls, so once
released, a case keeps its name and its program.
"""

from parity_tests.cases import (
    arithmetic,
    gradients,
    later_torch,
    loops,
    memory,
    misuse,
    operators,
    optimizer_state,
    optimizers,
    regions,
    reports,
    skips,
    state,
    updates,
    weight_cache,
)
from parity_tests.cases.case import Case

__all__ = ["CASES", "Case", "cases_for"]

# A report quotes the first case that fits a fault, so the plainer cases come first.
_AREAS = {
    "skips": skips.CASES,
    "updates": updates.CASES,
    "arithmetic": arithmetic.CASES,
    "gradients": gradients.CASES,
    "optimizers": optimizers.CASES,
    "optimizer state": optimizer_state.CASES,
    "state": state.CASES,
    "misuse": misuse.CASES,
    "regions": regions.CASES,
    "weight cache": weight_cache.CASES,
    "loops": loops.CASES,
    "later torch": later_torch.CASES,
    "operators": operators.CASES,
    "memory": memory.CASES,
    "user reports": reports.CASES,
}
CASES: dict[str, Case] = {}
for _area, _cases in _AREAS.items():
    for _case in _cases:
        _case.area = _area
        assert CASES.setdefault(_case.name, _case) is _case, f"Two cases are named {_case.name}."


def cases_for(device: str = "cpu") -> list[Case]:
    return [case for case in CASES.values() if case.device in (None, device)]
