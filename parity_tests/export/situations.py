"""These are the ways in which Java may call a model, and the batches that each is tried on."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import product
from typing import NamedTuple

import torch
from torch import Tensor, nn

from parity_tests.export.batch import Batch, positional_parameters
from python_ref.workloads.trainer import DTYPES

_LABELS = re.compile(r"label|target|_positions$|^y$")


class Situation(NamedTuple):
    training: bool
    gradients: bool
    precision: str
    has_labels: bool = True

    def __str__(self) -> str:
        mode = "training" if self.training else "evaluation"
        gradients = "" if self.gradients else " under no_grad"
        return (
            f"{mode}{gradients} in {self.precision}{'' if self.has_labels else ' with no labels'}"
        )

    @contextmanager
    def entered(self) -> Iterator[None]:
        dtype = DTYPES[self.precision]
        region = torch.autocast("cpu", dtype, enabled=dtype is not None)
        with torch.set_grad_enabled(self.gradients), region:
            yield


def of_evaluation(precision: str, may_lack_labels: bool) -> list[Situation]:
    labels = (True, False) if may_lack_labels else (True,)
    ways = product((False, True), dict.fromkeys([precision, "fp32"]), labels)
    return [Situation(False, *way) for way in ways]


def without_labels(batch: Batch, model: nn.Module) -> Batch | None:
    """Returns None unless the batch has labels that the model can do without."""
    needed = {name for name, it in positional_parameters(model).items() if it.default is it.empty}
    kept = {name: it for name, it in batch.tensors.items() if name in needed or not _is_label(name)}
    is_a_gap = batch.options is None and [*kept] != [*batch.tensors][: len(kept)]
    if len(kept) in (0, len(batch.tensors)) or is_a_gap:
        return None
    # Such a model makes its decoder's input from the labels.
    is_seq2seq = getattr(getattr(model, "config", None), "is_encoder_decoder", False)
    labels = batch.tensors.get("labels", torch.empty(0))
    if is_seq2seq and batch.options is not None and labels.dim() == 2:
        kept.setdefault("decoder_input_ids", labels.clamp(min=0))
    return batch.holding(kept)


def variants_of(batch: Batch) -> Iterator[Batch]:
    """Yields small batches on which models often take other paths.

    They have two rows or one, each with full masks and with padding.
    """
    for rows in (2, 1):
        few = _resized(batch, 0, rows)
        masks = [name for name, tensor in few.tensors.items() if _is_mask(name, tensor)][:3]
        for ends in product((1, 0), repeat=len(masks)):
            filled = {name: torch.ones_like(few.tensors[name]) for name in masks}
            for mask, end in zip(filled.values(), ends, strict=True):
                mask[:, -1] = end
            yield few.holding(few.tensors | filled)


def shortened(batch: Batch) -> Iterator[Batch]:
    """Yields a batch of another length, which would show a length that export has missed."""
    first = next(iter(batch.tensors.values()))
    if first.dim() > 1 and first.size(1) > 2:
        yield _resized(_resized(batch, 0, 2), 1, first.size(1) - 1)


def _is_label(name: str) -> bool:
    return bool(_LABELS.search(name))


def _is_mask(name: str, tensor: Tensor) -> bool:
    """A wrapper's inputs may have only numbers for names."""
    may_be_one = "mask" in name or "pad" in name or name.isdigit()
    is_binary = bool(((tensor == 0) | (tensor == 1)).all())
    return may_be_one and tensor.dim() == 2 and tensor.size(1) > 1 and is_binary


def _resized(batch: Batch, dimension: int, size: int) -> Batch:
    """Changes each tensor that is as large there as the first."""
    old = next(iter(batch.tensors.values())).shape[dimension : dimension + 1]
    return batch.holding({
        name: it.index_select(dimension, torch.arange(size) % old[0])
        if any(old) and it.shape[dimension : dimension + 1] == old else it
        for name, it in batch.tensors.items()
    })  # fmt: skip
