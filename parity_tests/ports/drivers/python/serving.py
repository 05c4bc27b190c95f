"""What every Python subject does, from loading torch to its last answer."""

import gc
import sys
import warnings
from collections.abc import Callable, Sequence
from pathlib import Path

from parity_tests.processes.channel import Channel


def serve(
    channel: Channel, name: str, load: Callable[[], object], folders: Sequence[str] = ()
) -> None:
    warnings.simplefilter("ignore")  # the searches provoke thousands, which would bury an error
    gc.disable()  # importing torch makes many objects, and next to no garbage
    from parity_tests.ports.drivers.python.driver import Driver

    # Last, so that a user's file cannot stand in for a module that the adapter needs.
    sys.path[:0] = (str(Path(folder).absolute()) for folder in folders)
    try:
        port = load()
    except ModuleNotFoundError as error:
        sys.exit(f"{error}. Modules are looked for in the current folder and on PYTHONPATH.")
    driver = Driver(port, name)
    gc.freeze()  # or every collection walks all of torch
    gc.enable()
    channel.serve(driver.answer)
