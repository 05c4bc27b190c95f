"""python -m parity_tests.adapters.python MODULE [FOLDER]"""

import gc
import importlib
import sys
import warnings
from pathlib import Path

from parity_tests.adapters.channel import Channel, run_child


def main(channel: Channel, module_name: str, *folders: str) -> None:
    warnings.simplefilter("ignore")  # the searches provoke thousands, which would bury an error
    gc.disable()  # importing torch makes many objects, and next to no garbage
    from parity_tests.adapters.python.driver import Driver

    # Last, so that a user's file cannot stand in for a module that the adapter needs.
    sys.path[:0] = (str(Path(folder).absolute()) for folder in folders)
    try:
        module = importlib.import_module(module_name)
    except ModuleNotFoundError as error:
        sys.exit(f"{error}. Modules are looked for in the current folder and on PYTHONPATH.")
    driver = Driver(module, module_name)
    gc.freeze()  # or every collection walks all of torch
    gc.enable()
    channel.serve(driver.answer)


if __name__ == "__main__":
    run_child(main)
