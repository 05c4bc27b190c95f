"""What a user's MODULE:FUNCTION gives."""

import random
import sys
import traceback
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from importlib import import_module
from pathlib import Path
from typing import Any

import numpy
import torch
from torch import Tensor, nn

from parity_tests.processes.channel import Refusal

_CONTRACT = "FUNCTION() returns (model, optimizer, batches), and may add a scheduler."


@dataclass(frozen=True)
class Own:
    model: nn.Module
    optimizer: Any
    batches: Iterable[Any]
    scheduler: Any = None


def load(target: str, seed: int) -> Own:
    module, _, name = target.partition(":")
    sys.path.insert(0, str(Path.cwd()))
    random.seed(seed)
    numpy.random.seed(seed)
    torch.manual_seed(seed)
    with users_code(target):
        given = getattr(import_module(module), name)()
    if not isinstance(given, tuple | list) or len(given) not in (3, 4):
        raise Refusal(f"{target} returned a {type(given).__name__}. {_CONTRACT}")
    own = Own(*given)
    if not isinstance(own.model, nn.Module) or not hasattr(own.batches, "__iter__"):
        kinds = ", ".join(type(part).__name__ for part in given)
        raise Refusal(f"{target} returned ({kinds}). {_CONTRACT}")
    if not own.model.training:  # or else parts of it are in evaluation mode on purpose
        own.model.train()
    return own


@contextmanager
def users_code(what: str) -> Iterator[None]:
    try:
        yield
    except Refusal:
        raise
    except (Exception, SystemExit) as error:
        hint = "\nModules are looked for in the current folder and on PYTHONPATH."
        lines = "".join(traceback.format_exception(error, limit=-3)).strip()
        raise Refusal(
            f"{what} failed:\n{lines[-2000:]}{hint * isinstance(error, ModuleNotFoundError)}"
        ) from None


def tensors_of(batch: object) -> list[Tensor]:
    parts: Any = batch if isinstance(batch, tuple | list) else [batch]
    if not parts or not all(isinstance(part, Tensor) for part in parts):
        kinds = ", ".join(type(part).__name__ for part in parts)
        raise Refusal(f"A batch holds ({kinds}). Make each a tuple of tensors, for model(*batch).")
    return [part.detach().clone(memory_format=torch.contiguous_format) for part in parts]


def outputs_of(result: object) -> list[Tensor]:
    """The loss comes first."""
    leaves = torch.utils._pytree.tree_leaves(result)
    return [leaf for leaf in leaves if isinstance(leaf, Tensor)]
