"""This is what `loop` is asked to check, and how the user's code is started."""

import runpy
import sys
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import cloudpickle

from parity_tests.errors import CouldNotRun
from parity_tests.loop.faults import CAUSES
from parity_tests.processes.user_code import load_function, look_in, module_name, split_target

Start = Callable[[], object]


@dataclass(frozen=True)
class Loop:
    name: str
    start: Start  # only a run calls it, so not even an import of the user's is made unprotected
    is_script: bool = False
    steps: int | None = None
    ranks: int | None = None
    allow: Sequence[str] = ()
    timeout: float = float("inf")

    def __post_init__(self) -> None:
        if unknown := [cause for cause in self.allow if cause not in CAUSES]:
            raise CouldNotRun(
                f"There is no cause named {unknown[0]!r} to allow. The causes are: "
                f"{', '.join(sorted(CAUSES))}."
            )
        for what, number in (("steps", self.steps), ("ranks", self.ranks)):
            if number is not None and number < 1:
                raise CouldNotRun(f"The number of {what} must be 1 or more, and not {number}.")


def script(file: str, arguments: Sequence[str]) -> Start:
    if not Path(file).is_file():
        raise CouldNotRun(
            f"There is no file {file}. Name a script, a module with -m, or MODULE:FUNCTION. Leave "
            "out python, and give --ranks in the place of torchrun."
        )
    return partial(_run_script, file, arguments)


def module(name: str, arguments: Sequence[str]) -> Start:
    return partial(_run_module, module_name(name), arguments)


def function(target: str) -> Start:
    split_target(target)
    return partial(_call_named, target)


def pickled(callable_: Start) -> Start:
    """Returns a way to call it in another Python."""
    return partial(_call_pickled, cloudpickle.dumps(callable_), sys.path)


def _run_script(file: str, arguments: Sequence[str]) -> None:
    look_in([str(Path(file).resolve().parent)])
    with _as_a_program(file, *arguments):
        runpy.run_path(str(Path(file).absolute()), run_name="__main__")


def _run_module(name: str, arguments: Sequence[str]) -> None:
    look_in(["."])
    with _as_a_program(name, *arguments):
        runpy.run_module(name, run_name="__main__", alter_sys=True)


@contextmanager
def _as_a_program(*argv: str) -> Iterator[None]:
    sys.argv = list(argv)
    try:
        yield
    except SystemExit as leaving:
        if leaving.code:
            raise
    threading._shutdown()  # type: ignore[attr-defined]  # as Python does, this waits for its threads


def _call_named(target: str) -> object:
    return load_function(target)()


def _call_pickled(data: bytes, path: Sequence[str]) -> object:
    look_in(path)
    return cloudpickle.loads(data)()
