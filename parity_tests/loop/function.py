"""This is `check_loop`."""

from collections.abc import Callable, Sequence
from dataclasses import replace

import torch

from parity_tests.errors import CouldNotRun
from parity_tests.loop import subject
from parity_tests.loop.check import apply_laws
from parity_tests.loop.command import check_in_a_child
from parity_tests.loop.report import LoopReport


def check_loop(
    function: Callable[[], object],
    *,
    steps: int | None = None,
    ranks: int | None = None,
    allow: Sequence[str] = (),
) -> LoopReport:
    """Runs `function` several times, and holds its training loop to the laws.

    It takes no arguments, trains for some steps, and may return its model. Each run is made in a
    copy of this process, so it changes neither your files nor your objects. The options are those
    of `amp-parity loop`. If it raises when run as written, this raises `CouldNotRun`.
    """
    if not callable(function) or isinstance(function, torch.nn.Module):
        raise CouldNotRun(
            f"check_loop takes the function that trains, and not a {type(function).__name__}. "
            "Write check_loop(train), without calling it."
        )
    name = getattr(function, "__name__", "the loop")
    allowed = [allow] if isinstance(allow, str) else allow
    loop = subject.Loop(name, function, steps=steps, ranks=ranks, allow=allowed)
    if torch.cuda.device_count():  # CUDA cannot be used in a fork of a process that has used it
        return check_in_a_child(replace(loop, start=subject.pickled(function)))
    return apply_laws(loop, lambda where: None)
