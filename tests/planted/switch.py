"""A port with the faults that a file names, so that one process can try them all."""

import os
from functools import cache
from pathlib import Path

from tests.planted import faithful, invented, published
from tests.planted.regressions import REGRESSIONS

FAULTS = {fault.name: fault for fault in published.FAULTS + invented.FAULTS}
_ALL = FAULTS | {change.name: change for _, change in REGRESSIONS}


@cache
def _with(names, part):
    classes = [getattr(_ALL[name], part) for name in names.splitlines()]
    bases = (faulty for faulty in classes if faulty is not getattr(faithful, part))
    return type(part, (*bases, getattr(faithful, part)), {})


def _planted(part):
    return _with(Path(os.environ["PLANTED"]).read_text(), part)


def GradScaler(device, **settings):
    return _planted("GradScaler")(**settings)


def autocast(**arguments):
    return _planted("autocast")(**arguments)
