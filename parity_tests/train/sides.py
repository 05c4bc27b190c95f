"""This starts the processes that train."""

import sys
import tempfile
from collections.abc import Mapping
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from parity_tests.errors import CouldNotRun
from parity_tests.export.command import PATIENCE
from parity_tests.processes import launches
from parity_tests.processes.job import Job, start_job
from parity_tests.processes.natives import wheel_libtorch


def kinds_of_ranks(ranks: int) -> dict[str, list[str]]:
    """Returns what each rank of each side trains with. The others are held to the first side."""
    kinds = {name: [name] * ranks for name in ("torch", "reference", "java")}
    if ranks > 1:
        kinds["mixed"] = ["java", *["torch"] * (ranks - 1)]
    return kinds


_ONE_RANK = kinds_of_ranks(1)


class Sides:
    """A side has a process for each rank. With one rank, they serve any number of runs."""

    def __init__(
        self,
        stack: ExitStack,
        kinds: Mapping[str, list[str]] = _ONE_RANK,
        on_wheel: bool = True,
        device: str = "cpu",
        is_timed: bool = False,
    ) -> None:
        self.ranks, self.on_wheel = len(kinds["java"]), on_wheel
        self._given = kinds, on_wheel, device, is_timed
        self.jobs: dict[str, list[Job]] = {side: [] for side in kinds}
        self.in_java: list[Job] = []
        libtorch = str(wheel_libtorch()) if on_wheel else ""
        # The wheel's libtorch brings its own CUDA, so that Maven need not fetch one.
        jvm = launches.jvm_options((), "cpu" if on_wheel else device, as_users_have_it=is_timed)
        commands = {
            "torch": launches.child("train.python_side", "torch.amp"),
            "reference": launches.child("train.python_side", "python_ref"),
            "java": launches.child("train.java_side", libtorch, *jvm),
        }
        folder = stack.enter_context(tempfile.TemporaryDirectory())
        for side, jobs in self.jobs.items():
            for rank, kind in enumerate(kinds[side]):
                name = f"Rank {rank} of {side}" if self.ranks > 1 else side
                environment = _environment(rank, self.ranks, f"{folder}/{side}")
                jobs.append(stack.enter_context(start_job(name, commands[kind], environment)))
                if kind == "java":
                    self.in_java.append(jobs[-1])

    def another(self, stack: ExitStack) -> "Sides":
        """Starts new processes like these."""
        return Sides(stack, *self._given)

    def call(self, method: str, *arguments: object, only: str = "") -> dict[str, list[Any]]:
        """Has all ranks of all sides, or of one, work at once, and returns their answers."""
        asked = {only: self.jobs[only]} if only else self.jobs
        for jobs in asked.values():
            for job in jobs:
                job.ask(method, *arguments)
        return {side: [job.receive(PATIENCE) for job in jobs] for side, jobs in asked.items()}


def require_wheel(java: Mapping[str, Any], python: Mapping[str, Any]) -> None:
    """Raises unless, by what they said at their start, both run on the same libtorch."""
    loaded = {Path(library).resolve().parent for library in java["libraries"]}
    if java["build"] != python["build"] or loaded - {wheel_libtorch().resolve()}:
        raise CouldNotRun(
            f"Java loaded another libtorch than Python's ({', '.join(map(str, loaded))}), so a "
            "difference need not be the port's. Install torch from PyPI, clear "
            "LD_LIBRARY_PATH, or measure with --natives maven."
        )


def _environment(rank: int, ranks: int, store: str) -> dict[str, str]:
    """The ranks meet in a file, since torch's TCP store would listen on every interface."""
    return launches.JAVA_LOCALE | {
        "RANK": str(rank),
        "WORLD_SIZE": str(ranks),
        "AMP_PARITY_STORE": store,
        "GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo",
    }
