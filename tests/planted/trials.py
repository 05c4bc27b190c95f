"""Checks of planted faults, through the same door as anyone's port."""

import os
import tempfile
from contextlib import contextmanager
from pathlib import Path
from unittest import mock

from parity_tests import Port, check
from parity_tests.cases import CASES
from tests.support import ROOT

SHORT = [case for case in CASES.values() if len(str(case.program)) < 3000]


@contextmanager
def planting():
    """Yields `plant(*names, **arguments)`, which checks a port with those faults."""
    with tempfile.TemporaryDirectory() as folder:
        switch = Path(folder, "faults")
        with (
            mock.patch.dict(os.environ, PLANTED=str(switch), PYTHONPATH=str(ROOT)),
            Port.python("tests.planted.switch") as port,
        ):

            def plant(*names, **arguments):
                switch.write_text("\n".join(names))
                return check(port, **arguments)

            yield plant


def causes(report):
    return [fault.shortest.cause for fault in report.faults]


def searched(plant, *names, cases=(), **arguments):
    """With a short search of the scaler."""
    return plant(
        *names, cases=cases, examples=40, keyword="test_case or search-scaler", **arguments
    )
