"""This child runs the machines, apart from the user's hypothesis."""

import sys
import zlib
from types import ModuleType

import hypothesis
from hypothesis.stateful import run_state_machine_as_test

from parity_tests.ports.search.machines import (
    AutocastMachine,
    ModelMachine,
    ProgramMachine,
    ScalerMachine,
)
from parity_tests.processes.channel import Channel
from parity_tests.protocol import ops, wire
from parity_tests.protocol.features import Feature

_MACHINES = {"scaler": ScalerMachine, "autocast": AutocastMachine, "model": ModelMachine}


class Drawer:
    def draw(self, search: str, number: int, examples: int, seed: int, offers: list[str]) -> str:
        programs: list[ops.Program] = []
        machine = _MACHINES[search]

        @hypothesis.seed(zlib.crc32(f"{seed} search-{search}-{number}".encode()))
        def new_machine() -> ProgramMachine:
            return machine(set(map(Feature, offers)), programs.append)

        settings = hypothesis.settings(
            max_examples=examples,
            stateful_step_count=machine.STEPS,
            phases=[hypothesis.Phase.generate],
            database=None,
            deadline=None,
            derandomize=False,
            suppress_health_check=list(hypothesis.HealthCheck),
        )
        run_state_machine_as_test(new_machine, settings=settings)  # type: ignore[arg-type]
        return wire.encode([program for program in programs if program]).decode()


def main(channel: Channel) -> None:
    # hypothesis draws constants from the source of any module outside site-packages, so the
    # programs would depend on how we were installed. It passes over a module with no file.
    for name, module in list(sys.modules.items()):
        if isinstance(module, ModuleType) and not name.startswith("hypothesis"):
            vars(module).pop("__file__", None)
    channel.serve_calls(Drawer())
