"""This looks at the numbers of a run as written, to say where they go wrong."""

from collections.abc import Callable
from typing import Any

from parity_tests.loop.inside.modules import Modules
from parity_tests.loop.inside.weights import Weights
from parity_tests.loop.recording import Conditions, RecordedStep


class Probe:
    def __init__(self, conditions: Conditions, weights: Weights, modules: Modules) -> None:
        pass

    def prepare(self, number: int) -> None:
        """What follows belongs to this step, from its forward pass on. It may be said twice."""

    def forward(self, call: Callable[[], Any], module: Any) -> Any:
        return call()

    def end(self, step: RecordedStep) -> None:
        """The step is about to be written down, and its `numbers` with it."""
