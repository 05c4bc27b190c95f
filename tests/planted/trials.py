"""Judges of planted faults, through the same door as anyone's port."""

import os
import tempfile
from contextlib import contextmanager
from pathlib import Path
from unittest import mock

from parity_tests.harness.judge import Judge
from parity_tests.harness.session import Options, open_judge
from tests.support import ROOT


@contextmanager
def planting(module="tests.planted.switch"):
    """Yields `plant(name, **options)`, which gives a fresh judge of that fault."""
    with tempfile.TemporaryDirectory() as folder:
        switch = Path(folder, "fault")
        switch.write_text("")
        with (
            mock.patch.dict(os.environ, PLANTED=str(switch), PYTHONPATH=str(ROOT)),
            open_judge(Options(python=module)) as first,
        ):

            def plant(name, **options):
                switch.write_text(name)
                return Judge(first.lockstep, first.subjects, **options)

            yield plant
