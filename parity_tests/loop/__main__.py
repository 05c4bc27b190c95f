"""python -m parity_tests.loop MODULE FUNCTION: the child of `amp-parity loop`."""

import gc
import importlib
import sys
from collections.abc import Callable
from pathlib import Path

import msgspec

from parity_tests.errors import CouldNotRun
from parity_tests.processes.channel import Channel, Refusal, run_child


def main(channel: Channel, module: str, name: str) -> None:
    gc.disable()  # importing torch makes many objects, and next to no garbage
    import torch._dynamo  # noqa: F401  # every optimizer needs it

    from parity_tests.loop.core import judge

    gc.freeze()  # or every collection walks all of torch
    gc.enable()
    # Last, so that a user's file cannot stand in for a module that we need.
    sys.path.insert(0, str(Path.cwd()))
    sys.argv = [module]  # the loop may parse its own
    channel.report(f"while {module} was imported", "progress")
    function = _find(module, name)
    try:
        report = judge(function, f"{module}:{name}", lambda now: channel.report(now, "progress"))
    except CouldNotRun as error:
        raise Refusal(str(error)) from None
    channel.report(msgspec.to_builtins(report))


def _find(module: str, name: str) -> Callable[[], object]:
    try:
        imported = importlib.import_module(module)
    except ModuleNotFoundError as error:
        raise Refusal(
            f"{error}. Modules are looked for in the current folder and on PYTHONPATH."
        ) from None
    function: object = getattr(imported, name, None)
    if not callable(function):
        raise Refusal(
            f"{module} has no function named {name}. Name one that takes no arguments, and trains "
            "for some steps."
        )
    return function


if __name__ == "__main__":
    run_child(main)
