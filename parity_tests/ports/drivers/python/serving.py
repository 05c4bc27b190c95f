"""This child serves a Python module as a subject."""

import gc
import sys
import warnings
from collections.abc import Callable

from parity_tests.errors import CouldNotRun
from parity_tests.ports.drivers.python.driver import Driver
from parity_tests.processes.channel import Channel
from parity_tests.processes.user_code import load_module


def main(channel: Channel, module: str, *folders: str) -> None:
    serve(channel, module, lambda: load_module(module, folders))


def serve(channel: Channel, name: str, load: Callable[[], object]) -> None:
    warnings.simplefilter("ignore")  # the searches provoke thousands, which would bury an error
    try:
        driver = Driver(load(), name)
    except CouldNotRun as refusal:  # the public protocol has no refusals
        sys.exit(str(refusal))
    gc.freeze()  # or every collection walks all that the port has imported
    channel.serve(driver.answer)
