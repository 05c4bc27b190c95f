"""This measures the largest 16-bit value that each module computes."""

import math
from typing import Any

from parity_tests.loop.numbers.calls import Calls
from parity_tests.loop.numbers.operators import HALVES, Call, Operators, magnitude


class Room(Operators):
    def __init__(self, calls: Calls, largest: dict[int | None, float]) -> None:
        super().__init__()
        self._calls, self._largest = calls, largest

    def look_at(self, call: Call) -> Any:
        result = call.run()
        for output in call.outputs:
            largest = magnitude(output)
            if not self.is_masked(call, output, largest) and output.dtype in HALVES:
                self.note(self._calls.module, largest)
        return result

    def note(self, module: int | None, value: float) -> None:
        if math.isfinite(value):
            self._largest[module] = max(value, self._largest.get(module, 0))
