"""The `python_ref` in a folder of mutants, imported anew whenever a file there says so."""

import importlib
import os
import sys
from pathlib import Path

FOLDER = Path(os.environ["MUTATED"])
sys.path.insert(0, str(FOLDER))
sys.dont_write_bytecode = True  # a mutant can have the size and time of the one before it


def _reference():
    if (FOLDER / "reload").exists():
        (FOLDER / "reload").unlink()
        for name in [name for name in sys.modules if name.startswith("python_ref")]:
            del sys.modules[name]
    return importlib.import_module("python_ref")


def GradScaler(**settings):
    return _reference().GradScaler(**settings, guarded=False)


def autocast(**arguments):
    return _reference().autocast(**arguments)
