"""This is the runner's side of `loop`. In a child, the loop may print, crash or hang."""

import msgspec

from parity_tests.loop.report import LoopReport
from parity_tests.processes import launches
from parity_tests.processes.job import start_job
from parity_tests.processes.user_code import split_target


def check_in_a_child(target: str, timeout: float) -> LoopReport:
    split_target(target)
    with start_job(target, launches.child("loop.child", target)) as job:
        job.receive()  # torch is imported, which does not count as the loop's time
        fields = job.receive(timeout, if_slow="If it is only slow, raise --timeout.")
    return msgspec.convert(fields, LoopReport)
