"""Starts the processes that train, and makes sure that they run on what they should."""

import sys
import tempfile
from collections.abc import Mapping
from contextlib import ExitStack
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from parity_tests.errors import CouldNotRun
from parity_tests.processes import launches
from parity_tests.processes.job import Job, start_job
from parity_tests.processes.natives import wheel_libtorch
from python_ref.workloads.settings import Settings

ORACLE = "torch"
_AMP_MODULES = {"torch": "torch.amp", "reference": "python_ref"}


@dataclass(frozen=True)
class Side:
    """One way to train, as one process for each rank."""

    name: str
    kinds: list[str]
    ranks: list[Job]


@dataclass(frozen=True)
class Plan:
    settings: Settings
    on_wheel: bool = True  # whether Java runs on the libtorch that Python uses
    ranks: int = 1
    exported: str | None = None  # the folder with a user's model, for Java

    @property
    def natives(self) -> str:
        """The device whose natives Maven must fetch. The wheel's libtorch brings its own CUDA."""
        return "cpu" if self.on_wheel else self.settings.device


def java_arguments(plan: Plan) -> list[str]:
    given = asdict(plan.settings) | {"libtorch": wheel_libtorch() if plan.on_wheel else None}
    given["exported"] = plan.exported
    flags = {f"--{key.replace('_', '-')}": value for key, value in given.items()}
    return [
        str(flags.pop("--workload")),
        *(
            flag if value is True else f"{flag}={_in_java(value)}"
            for flag, value in flags.items()
            if value is not None and value is not False
        ),
    ]


def start_process(
    kind: str,
    stack: ExitStack,
    natives: str,
    name: str = "",
    environment: Mapping[str, str] = {},
    *,
    is_timed: bool = False,
) -> Job:
    if kind == "java":
        options = launches.jvm_options(device=natives, as_users_have_it=is_timed)
        command = launches.child("train.java_side", *options)
        environment = {**environment, **launches.JAVA_LOCALE}
    else:
        command = launches.child("train.python_side", _AMP_MODULES[kind])
    return stack.enter_context(start_job(name or kind, command, environment))


def ask_to_start(job: Job, kind: str, plan: Plan) -> None:
    if kind == "java":
        job.ask("start", java_arguments(plan))
    else:
        job.ask("start", asdict(plan.settings))


def kinds_of_sides(ranks: int) -> dict[str, list[str]]:
    """What each rank of each side trains with."""
    kinds = {name: [name] * ranks for name in (ORACLE, "reference", "java")}
    if ranks > 1:
        kinds["mixed"] = ["java", *[ORACLE] * (ranks - 1)]
    return kinds


def start_sides(ranks: int, stack: ExitStack, natives: str = "cpu") -> list[Side]:
    """The stack ends them. With one rank, they serve any number of runs on the same natives."""
    sides = []
    folder = stack.enter_context(tempfile.TemporaryDirectory())
    for name, members in kinds_of_sides(ranks).items():
        store = f"{folder}/{name}"
        titles = [f"Rank {rank} of {name}" for rank in range(ranks)] if ranks > 1 else [name]
        jobs = [
            start_process(kind, stack, natives, titles[rank], _rank_environment(rank, ranks, store))
            for rank, kind in enumerate(members)
        ]
        sides.append(Side(name, members, jobs))
    return sides


def require_wheel(java: dict[str, Any], python: dict[str, Any]) -> None:
    """Takes what the two said of themselves."""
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


def _in_java(value: object) -> str:
    special = {"inf": "Infinity", "-inf": "-Infinity", "nan": "NaN"}
    return special.get(str(value), str(value)) if isinstance(value, float) else str(value)
