"""The three searches are cut into parts, which can run on different workers."""

from collections.abc import Set
from dataclasses import dataclass

from parity_tests.ports.search.values import Dice
from parity_tests.ports.search.writers import AutocastWriter, ModelWriter, ScalerWriter
from parity_tests.protocol import ops
from parity_tests.protocol.features import Feature

DEFAULT_EXAMPLES = 300
_PART = 75  # examples
_WRITERS = {
    Feature.SCALER: ScalerWriter,
    Feature.AUTOCAST: AutocastWriter,
    Feature.MODEL: ModelWriter,
}


@dataclass(frozen=True)
class Part:
    search: Feature
    number: int
    examples: int
    seed: int
    area = "search"

    @property
    def name(self) -> str:
        return f"search-{self.search}-{self.number}"

    @property
    def needs(self) -> set[Feature]:
        return {self.search}

    def programs(self, offers: Set[Feature]) -> list[ops.Program]:
        seeds = (f"{self.seed} {self.name} {index}" for index in range(self.examples))
        return [_WRITERS[self.search](Dice(seed), offers).write() for seed in seeds]


def parts(examples: int = DEFAULT_EXAMPLES, seed: int = 0) -> list[Part]:
    return [
        Part(search, start // _PART + 1, min(_PART, examples - start), seed)
        for search in _WRITERS
        for start in range(0, examples, _PART)
    ]
