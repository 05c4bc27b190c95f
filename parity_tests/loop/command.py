"""This is the runner's side of `loop`. It never imports torch."""

import base64
import logging
import pickle

import msgspec

from parity_tests.loop.report import LoopReport
from parity_tests.loop.subject import Loop
from parity_tests.processes import launches
from parity_tests.processes.job import start_job


def check_in_a_child(loop: Loop) -> LoopReport:
    with start_job(loop.name, launches.child("loop.child")) as job:
        job.ask("check", base64.b64encode(pickle.dumps(loop)).decode())
        try:
            fields = job.receive(on_progress=logging.getLogger("amp-parity").info)
        except KeyboardInterrupt:
            job.interrupt()  # so that it deletes what the run has written
            raise
    return msgspec.convert(fields, LoopReport)
