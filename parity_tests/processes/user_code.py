"""This is the one way to load a user's code. The runner checks its name, and a child imports it."""

import sys
import traceback
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from importlib import import_module
from pathlib import Path
from types import ModuleType

from parity_tests.errors import CouldNotRun

_WHERE = "Modules are looked for in the current folder and on PYTHONPATH."


def module_name(given: str) -> str:
    """Returns it, if it can be the name of a module."""
    if given.endswith(".py") or not given.replace(".", "_").isidentifier():
        raise CouldNotRun(
            f"This takes a module's name, such as my_port, and not {given!r}. {_WHERE}"
        )
    return given


def split_target(target: str) -> tuple[str, str]:
    """Returns the two names in MODULE:FUNCTION."""
    module, _, function = target.partition(":")
    if not function.isidentifier():
        raise CouldNotRun(f"This takes MODULE:FUNCTION, such as my_code:main, and not {target!r}.")
    return module_name(module), function


def look_in(folders: Sequence[str]) -> None:
    """Call this after our own imports, so that a user's file cannot stand in for one of them."""
    sys.path[:0] = (str(Path(folder).absolute()) for folder in folders)


def load_module(name: str, folders: Sequence[str] = (".",)) -> ModuleType:
    look_in(folders)
    sys.argv = [name]  # the module may parse its arguments, and must not find ours
    with users_code(f"Importing {name}"):
        return import_module(name)


def load_function(target: str) -> Callable[[], object]:
    module, name = split_target(target)
    function: object = getattr(load_module(module), name, None)
    if not callable(function):
        raise CouldNotRun(
            f"{module} has no function named {name}. Name one that takes no arguments."
        )
    return function


@contextmanager
def users_code(what: str) -> Iterator[None]:
    """Turns whatever the block raises into a refusal that shows the end of the traceback."""
    try:
        yield
    except CouldNotRun:
        raise
    except (Exception, SystemExit) as error:
        lines = "".join(traceback.format_exception(error, limit=-3)).strip()[-2000:]
        hint = f". {_WHERE}" if isinstance(error, ModuleNotFoundError) else ""
        raise CouldNotRun(f"{what} failed:\n{lines}{hint}") from None
