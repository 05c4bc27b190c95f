"""This runs a user's model again up to its first divergence, and records that step in detail."""

import logging
from contextlib import ExitStack
from dataclasses import replace

from parity_tests.export.command import start_source
from parity_tests.output.text import one_line
from parity_tests.traces.divergence import Divergence
from parity_tests.traces.operators import OF_THE_PASSES
from parity_tests.train.report import TrainingReport
from parity_tests.train.sides import Sides
from parity_tests.train.training import Training
from parity_tests.train.user_model import UserModel

log = logging.getLogger("amp-parity")


def name_the_operators(report: TrainingReport, sides: Sides, model: UserModel | None) -> None:
    """Adds them to the report's divergences. No trouble in that may hide those."""
    found = {
        name: side.divergence
        for name, side in report.sides.items()
        if side.divergence and side.divergence.part in OF_THE_PASSES
    }
    if not found:
        return
    if not model:
        _excuse(found, "Our workloads are written by hand in Java, so they have no detail.")
        return
    steps = {divergence.step for divergence in found.values()}
    log.info(f"{one_line(report.headline())}. Running again to there, to name the operator")
    try:
        with ExitStack() as stack:
            # New processes have none of the state that the user's code has left in the old ones.
            again, settings = sides.another(stack), replace(report.settings, steps=max(steps))
            model = model.again(settings, start_source(stack))
            replayed = Training(again, settings, model, detailed=steps).run()
    except (Exception, KeyboardInterrupt) as trouble:
        _excuse(found, f"The second run stopped. {trouble}")
        return
    _excuse(found, "A second run did not differ in the same place, so the runs do not repeat.")
    for name, divergence in found.items():
        seen = replayed.sides[name].divergence
        if seen and (seen.step, seen.what) == (divergence.step, divergence.what):
            divergence.operator, divergence.detail = seen.operator, seen.detail
            divergence.cause = seen.cause


def _excuse(found: dict[str, Divergence], why: str) -> None:
    for divergence in found.values():
        divergence.detail = f"No operator can be named. {why}".rstrip()
