"""Random programs, drawn by hypothesis state machines."""

import zlib
from collections.abc import Iterator, Set
from dataclasses import dataclass

import hypothesis
from hypothesis.configuration import set_hypothesis_home_dir
from hypothesis.stateful import run_state_machine_as_test

from parity_tests.harness.java_build import cache_folder
from parity_tests.harness.search.machines import (
    AutocastMachine,
    ModelMachine,
    ProgramMachine,
    ScalerMachine,
)
from parity_tests.protocol import ops
from parity_tests.protocol.features import Feature

DEFAULT_EXAMPLES = 300
_PART = 75  # examples: parts spread over cores, and bound what hypothesis remembers
_BATCH = 25

_MACHINES: dict[str, tuple[type[ProgramMachine], Feature]] = {
    "scaler": (ScalerMachine, Feature.SCALER),
    "autocast": (AutocastMachine, Feature.AUTOCAST),
    "model": (ModelMachine, Feature.MODEL),
}

set_hypothesis_home_dir(cache_folder() / "hypothesis")


@dataclass(frozen=True)
class Part:
    """A piece of one search, which depends on no other piece."""

    search: str
    number: int
    examples: int
    seed: int

    @property
    def name(self) -> str:
        return f"search-{self.search}-{self.number}"

    @property
    def needs(self) -> Feature:
        return _MACHINES[self.search][1]

    def batches(self, offers: Set[Feature]) -> Iterator[list[ops.Program]]:
        programs: list[ops.Program] = []
        machine = _MACHINES[self.search][0]

        @hypothesis.seed(zlib.crc32(f"{self.seed} {self.name}".encode()))
        def new_machine() -> ProgramMachine:
            return machine(offers, programs.append)

        settings = hypothesis.settings(
            max_examples=self.examples,
            stateful_step_count=machine.STEPS,
            phases=[hypothesis.Phase.generate],
            database=None,
            deadline=None,
            derandomize=False,
            suppress_health_check=list(hypothesis.HealthCheck),
        )
        run_state_machine_as_test(new_machine, settings=settings)  # type: ignore[arg-type]
        for start in range(0, len(programs), _BATCH):
            yield programs[start : start + _BATCH]


def parts(examples: int, seed: int) -> list[Part]:
    return [
        Part(search, start // _PART + 1, min(_PART, examples - start), seed)
        for search in _MACHINES
        for start in range(0, examples, _PART)
    ]
