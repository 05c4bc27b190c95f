"""A port that is whichever fault a file names, so that one process can try them all."""

import os
from pathlib import Path

from tests.planted import faithful, invented, published

FAULTS = {fault.name: fault for fault in published.FAULTS + invented.FAULTS}


def _port():
    return FAULTS.get(Path(os.environ["PLANTED"]).read_text(), faithful)


def GradScaler(device, **settings):
    return _port().GradScaler(**settings)


def autocast(**arguments):
    return _port().autocast(**arguments)
