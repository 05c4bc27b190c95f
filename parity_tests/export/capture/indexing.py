"""This spells out indexing in operators, since torch's own reads sizes where no one sees it."""

import operator
import sys
from collections.abc import Sequence
from typing import Any

import numpy
import torch
from torch import Tensor

from parity_tests.export.capture.aside import aside
from parity_tests.export.capture.numbers import number_in, plain
from parity_tests.export.capture.origins import NONE
from parity_tests.export.capture.tape import Tape, distinct
from parity_tests.export.nodes import sliced
from python_ref._operators import unwatched

aten = torch.ops.aten
_MASKS = (torch.bool, torch.uint8)


def get(tape: Tape, tensor: Tensor, index: Any) -> Any:
    view, chosen = _narrowed(tape, tensor, index)
    if chosen:
        return aten.index.Tensor(view, chosen)
    return aten.alias(view) if view is tensor else view


def put(tape: Tape, tensor: Tensor, index: Any, value: Any) -> None:
    if number_in(value):
        value = torch.scalar_tensor(value, dtype=tensor.dtype)
    elif not isinstance(value, Tensor):
        with unwatched():
            (filled := torch.empty((), dtype=tensor.dtype))[...] = value
        value = aten.lift_fresh(filled)
    view, chosen = _narrowed(tape, tensor, index)
    with unwatched():
        rank = aten.index.Tensor(view.detach(), chosen).dim() if chosen else view.dim()
    while value.dim() > rank and value.size(0) == 1:
        value = value.squeeze(0)
    if chosen:
        aten.index_put_(view, chosen, value)
    elif value.dim() == 0 < view.dim():
        view.fill_(value)
    else:
        view.copy_(value)


def _narrowed(tape: Tape, tensor: Tensor, index: Any) -> tuple[Tensor, list[Tensor | None]]:
    """Returns the view that the plain indices give, and the tensors that index that view."""
    if isinstance(index, slice):  # alone, it is never left out
        return aten.slice.Tensor(tensor, 0, *_bounds(index)), []
    parts = [_prepared(part) for part in (index if _is_several(index) else [index])]
    view, dimension, chosen = tensor, 0, list[Tensor | None]()
    for position, part in enumerate(parts):
        taken = 1
        if part is Ellipsis:
            taken = view.dim() - dimension - sum(map(_dimensions_of, parts[position + 1 :]))
        elif part is None:
            view = view.unsqueeze(dimension)
        elif isinstance(part, slice):
            view = _slice(tape, view, dimension, *_bounds(part))
        elif isinstance(part, Tensor):
            view = view if part.dim() else view.unsqueeze(dimension)
            chosen.append(part if part.dim() else torch.zeros(int(bool(part)), dtype=torch.int64))
            dimension += max(1, _dimensions_of(part))
            continue
        else:
            view, taken = aten.select.int(view, dimension, part), 0
        dimension += taken
        chosen += [None] * taken
    while chosen and chosen[-1] is None:
        chosen.pop()
    return view, chosen


def _is_several(index: Any) -> bool:
    """As in NumPy of old, a short list that holds more than numbers counts as a tuple."""
    if isinstance(index, list) and len(index) < 32:
        several = (Tensor, Sequence, numpy.ndarray, slice)
        return any(it is None or it is Ellipsis or isinstance(it, several) for it in index)
    return isinstance(index, tuple)


def _prepared(part: Any) -> Any:
    if isinstance(part, (bool, numpy.bool_, Sequence, numpy.ndarray)):
        made = torch.tensor(part)
        part = made if made.dtype in _MASKS else made.long()
    is_integer = isinstance(part, Tensor) and part.dtype not in _MASKS and part.dim() == 0
    return _integer(part) if is_integer or isinstance(part, numpy.integer) else part


def _dimensions_of(part: Any) -> int:
    if isinstance(part, Tensor) and part.dtype in _MASKS:
        return part.dim()
    return 0 if part is None or part is Ellipsis else 1


def _integer(value: Any) -> Any:
    if isinstance(value, Tensor):
        return value.item()
    return value if number_in(value) else operator.index(value)


def _bounds(part: slice) -> list[Any]:
    given = zip((part.start, part.stop, part.step), (0, sys.maxsize, 1), strict=True)
    return [default if bound is None else _integer(bound) for bound, default in given]


@aside
def _slice(tape: Tape, view: Tensor, dimension: int, *bounds: Any) -> Tensor:
    if not any(map(number_in, bounds)) and bounds == (0, sys.maxsize, 1):
        return view
    result = sliced(view, dimension, *plain(bounds))
    reference = tape.value("slice", [view, dimension, *bounds])
    return tape.bind(distinct(result) if result is view else result, reference, NONE)
