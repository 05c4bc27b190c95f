"""This is what autocast does to each operator. operators.json has the lists, as torch 2.10 gave
them, and what each later version has changed.

Only inputs in float32, float16 and bfloat16 are cast, and only on the region's device. An operator
with no rule gets its inputs as they are.
"""

import json
import re
from enum import StrEnum
from functools import cache
from importlib.resources import files


class Rule(StrEnum):
    LOW_PRECISION = "low precision"  # the region's dtype
    FLOAT32 = "float32"
    WIDEST = "widest"  # float32 if any input is, and else the region's dtype
    REFUSED = "refused"


@cache
def rules(device: str, torch_version: str = "2.10") -> dict[str, Rule]:
    """Maps libtorch's names to their rules, as of the last measured version up to this one."""
    table = json.loads(files(__package__).joinpath("operators.json").read_bytes())
    found = {operator: rule for rule, operators in table[device].items() for operator in operators}
    for version, changes in table["later"].items():
        if _minor(version) <= _minor(torch_version):
            found |= changes[device]
    return {operator: Rule(rule) for operator, rule in found.items() if rule}


def _minor(version: str) -> list[int]:
    return [int(number) for number in re.findall(r"\d+", version)[:2]]
