"""The processes that train."""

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

_AMP_MODULES = {"torch": "torch.amp", "reference": "python_ref"}


def kinds_of_ranks(ranks: int) -> dict[str, list[str]]:
    """Returns what each rank of each side trains with. The others are held to the first side."""
    kinds = {name: [name] * ranks for name in ("torch", "reference", "java")}
    if ranks > 1:
        kinds["mixed"] = ["java", *["torch"] * (ranks - 1)]
    return kinds


def start_trainer(
    stack: ExitStack,
    kind: str,
    on_wheel: bool = True,
    device: str = "cpu",
    *,
    name: str = "",
    environment: Mapping[str, str] = {},
    is_timed: bool = False,
) -> Job:
    """Starts a process that trains with torch's AMP, with the reference or in Java."""
    if kind == "java":
        libtorch = str(wheel_libtorch()) if on_wheel else ""
        # The wheel's libtorch brings its own CUDA, so that Maven need not fetch one.
        options = launches.jvm_options((), "cpu" if on_wheel else device, as_users_have_it=is_timed)
        command = launches.child("train.java_side", libtorch, *options)
        environment = {**environment, **launches.JAVA_LOCALE}
    else:
        command = launches.child("train.python_side", _AMP_MODULES[kind])
    return stack.enter_context(start_job(name or kind, command, environment))


class Sides:
    """A side has a process for each rank. With one rank, they serve any number of runs."""

    def __init__(
        self, stack: ExitStack, ranks: int = 1, on_wheel: bool = True, device: str = "cpu"
    ) -> None:
        self.ranks, self.on_wheel = ranks, on_wheel
        self.jobs: dict[str, list[Job]] = {}
        self.in_java: list[Job] = []
        folder = stack.enter_context(tempfile.TemporaryDirectory())
        for side, kinds in kinds_of_ranks(ranks).items():
            for rank, kind in enumerate(kinds):
                name = f"Rank {rank} of {side}" if ranks > 1 else side
                environment = _rank_environment(rank, ranks, f"{folder}/{side}")
                job = start_trainer(
                    stack, kind, on_wheel, device, name=name, environment=environment
                )
                self.jobs.setdefault(side, []).append(job)
                if kind == "java":
                    self.in_java.append(job)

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


def _rank_environment(rank: int, ranks: int, store: str) -> dict[str, str]:
    """The ranks meet in a file, since torch's TCP store would listen on every interface."""
    return {
        "RANK": str(rank),
        "WORLD_SIZE": str(ranks),
        "AMP_PARITY_STORE": store,
        "GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo",
    }
