"""This records one call of a model."""

import traceback
from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import Tensor, nn

from parity_tests.errors import CouldNotRun
from parity_tests.export.batch import Batch
from parity_tests.export.capture import members
from parity_tests.export.capture.python_calls import Calls
from parity_tests.export.capture.tape import OPEN, Shared, Tape
from parity_tests.export.nodes import Node
from parity_tests.export.refusal import Failure, Refusal
from parity_tests.export.situations import Situation
from python_ref._operators import watching

_OUR_FOLDERS = ("/parity_tests/export/", "/python_ref/", "/torch/_ops.py", "/contextlib.py")


def record(
    model: nn.Module, batch: Batch, situation: Situation, shared: Shared, calls: Calls
) -> tuple[list[Node], dict[str, Tensor]]:
    """Returns the path and the outputs. The weights stay as the call has left them."""
    batch = batch.copy()
    with situation.entered(), torch.compiler.set_stance("force_eager"):
        tape = Tape(shared, batch.tensors)
        try:
            with failures_named(), _written(tape, calls):
                outputs = batch.given_to(model)
        except Refusal as refusal:
            raise tape.refusal or refusal from None
        finally:
            replaced = shared.weights.take_back_replaced()
        if tape.refusal:
            raise tape.refusal
        if tape.failed_at:
            deed = "catches the error of an operator, which a graph cannot do"
            tape.refuse(deed, "Test for that case with an `if`.", tape.failed_at)
        if not outputs:
            raise Refusal("The model returns no tensor. Return the loss, or an object with .loss.")
        for weight, new in replaced:
            tape.emit("set_data", [weight.tensor, new], 0, replaces=True)
        tape.emit("return", list(outputs.values()), 0, names=list(outputs))
    for weight, new in replaced:
        weight.tensor.data = new
    return tape.nodes, outputs


@contextmanager
def failures_named() -> Iterator[None]:
    """Turns what the model raises into a failure that shows where its own code was."""
    try:
        yield
    except CouldNotRun:
        raise
    except (Exception, SystemExit) as error:
        frames = traceback.extract_tb(error.__traceback__)
        theirs = [it for it in frames if not any(name in it.filename for name in _OUR_FOLDERS)]
        lines = [*traceback.format_list(theirs[-2:]), *traceback.format_exception_only(error)]
        raise Failure(f"The model fails on a batch:\n{''.join(lines).rstrip()[:2000]}") from None


@contextmanager
def _written(tape: Tape, calls: Calls) -> Iterator[None]:
    OPEN.append(tape)
    try:
        with members.followed(tape), calls.watched(tape), watching(tape.operator):
            yield
    finally:
        OPEN.pop().close()
