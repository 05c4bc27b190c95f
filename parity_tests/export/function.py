"""This calls a user's MODULE:FUNCTION, and checks what it returns."""

import random
from collections.abc import Iterable
from typing import Any, NamedTuple

import numpy
import torch
from torch import nn

from parity_tests.errors import CouldNotRun
from parity_tests.processes.user_code import load_function, users_code

_CONTRACT = "FUNCTION() returns (model, optimizer, batches), and may add a scheduler."


class Setup(NamedTuple):
    model: nn.Module
    optimizer: Any
    batches: Iterable[Any]
    scheduler: Any = None


def load(target: str, seed: int) -> Setup:
    random.seed(seed)
    numpy.random.seed(seed)
    torch.manual_seed(seed)
    with users_code(target):
        given = load_function(target)()
    if not isinstance(given, tuple | list) or len(given) not in (3, 4):
        raise CouldNotRun(f"{target} returned a {type(given).__name__}. {_CONTRACT}")
    setup = Setup(*given)
    if not isinstance(setup.model, nn.Module) or not hasattr(setup.batches, "__iter__"):
        kinds = ", ".join(type(part).__name__ for part in given)
        raise CouldNotRun(f"{target} returned ({kinds}). {_CONTRACT}")
    if not setup.model.training:  # or else parts of it are in evaluation mode on purpose
        setup.model.train()
    return setup
