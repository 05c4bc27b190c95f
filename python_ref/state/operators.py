"""What autocast does to each operator. operators.json has the lists, as torch gave them.

Only inputs in float32, float16 and bfloat16 are cast, and only on the region's device. An operator
with no rule gets its inputs as they are.
"""

import json
from enum import StrEnum
from functools import cache
from importlib.resources import files


class Rule(StrEnum):
    LOW_PRECISION = "low precision"  # the region's dtype
    FLOAT32 = "float32"
    WIDEST = "widest"  # float32 if any input is, and else the region's dtype
    REFUSED = "refused"


@cache
def rules(device: str) -> dict[str, Rule]:
    """By libtorch's name of each operator that has one."""
    lists = json.loads(files(__package__).joinpath("operators.json").read_bytes())[device]
    return {operator: Rule(rule) for rule, operators in lists.items() for operator in operators}
