"""This child exports a user's model, and hands out its batches."""

import logging
import warnings
from collections import deque
from collections.abc import Iterator
from itertools import chain, islice
from operator import length_hint
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save_file

from parity_tests.errors import CouldNotRun
from parity_tests.export import function, optimizers
from parity_tests.export.batch import Batch
from parity_tests.export.exporter import export
from parity_tests.processes.channel import Channel
from parity_tests.processes.user_code import users_code
from python_ref.checkpoint import CheckpointError

_MOST, _MOST_BYTES = 256, 2**28  # of the batches that export looks at


class Source:
    """It has a process to itself, so that neither export nor a loader disturbs `train`."""

    def start(self, target: str, seed: int, threads: int) -> None:
        torch.set_num_threads(threads)
        self._setup = function.load(target, seed)
        self._batches, self._read = self._epochs(), deque[Batch]()

    def optimizer(self) -> dict[str, Any]:
        return optimizers.describe(self._setup)

    def form(self) -> dict[str, Any]:
        """Returns what the batches have beside their tensors, which are handed out by position."""
        (first,) = self._ahead(1)
        return {"names": list(first.tensors), "options": first.options}

    def export(self, file: str, precision: str) -> list[str]:
        return export(self._setup, self._examples(), precision, Path(file))

    def count(self, most: int) -> int:
        """Returns the number of batches in one pass."""
        try:
            return min(len(self._setup.batches), most)  # type: ignore[arg-type]
        except TypeError:
            return sum(1 for _ in self._ahead(most))

    def skip(self, count: int) -> None:
        for _ in range(count):
            self._next()

    def write_batches(self, files: list[str]) -> None:
        for file in files:
            if (batch := self._next()) is None:
                raise CouldNotRun(
                    "The batches have run out. Return a list of them, or lower --steps."
                )
            save_file(
                {str(index): tensor for index, tensor in enumerate(batch.tensors.values())}, file
            )

    def _examples(self) -> Iterator[Batch]:
        """They are read one by one, so that export sees what reading does to the model."""
        size = 0
        for batch in self._ahead(max(2, min(length_hint(self._setup.batches, _MOST), _MOST))):
            yield batch
            if (size := size + sum(it.nbytes for it in batch.tensors.values())) > _MOST_BYTES:
                return

    def _ahead(self, count: int) -> Iterator[Batch]:
        """Yields the next batches, and keeps them to hand out later."""
        for index in range(count):
            if index == len(self._read):
                self._read += islice(self._batches, 1)
            if not self._read:
                raise CouldNotRun("There are no batches. Return at least one.")
            if index == len(self._read):
                return
            yield self._read[index]

    def _next(self) -> Batch | None:
        return self._read.popleft() if self._read else next(self._batches, None)

    def _epochs(self) -> Iterator[Batch]:
        """Yields batches until a pass is empty, as the second over a generator is."""
        model, first = self._setup.model, None
        with users_code("Reading the batches"):
            while (start := next(epoch := iter(self._setup.batches), None)) is not None:
                for batch in (Batch.of(given, model) for given in chain([start], epoch)):
                    first = first or batch
                    yield batch.like(first)


def main(channel: Channel) -> None:
    warnings.simplefilter("ignore")
    logging.getLogger("torch").setLevel(logging.CRITICAL)
    channel.serve_calls(Source(), CheckpointError)
