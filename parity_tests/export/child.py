"""This child exports a user's model, and hands out its batches."""

import logging
import warnings
from collections.abc import Iterator
from itertools import chain, islice
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save_file

from parity_tests.errors import CouldNotRun
from parity_tests.export import function, optimizers
from parity_tests.export.model_file import export
from parity_tests.processes.channel import Channel
from parity_tests.processes.user_code import users_code
from python_ref.checkpoint import CheckpointError


class Source:
    """It has a process to itself, so that neither export nor a loader disturbs `train`."""

    def start(self, target: str, seed: int, threads: int) -> None:
        torch.set_num_threads(threads)
        self._setup = function.load(target, seed)
        self._batches = self._epochs()

    def optimizer(self) -> dict[str, Any]:
        return optimizers.describe(self._setup)

    def export(self, file: str, precision: str) -> list[str]:
        return export(self._setup.model, self._ahead(2), precision, Path(file))

    def count(self, most: int) -> int:
        """Returns the number of batches in one pass."""
        batches = self._setup.batches
        try:
            return min(len(batches), most)  # type: ignore[arg-type]
        except TypeError:
            return len(self._ahead(most))

    def skip(self, count: int) -> None:
        next(islice(self._batches, count, count), None)

    def write_batches(self, files: list[str]) -> None:
        for file in files:
            if (batch := next(self._batches, None)) is None:
                raise CouldNotRun(
                    "The batches have run out. Return a list of them, or lower --steps."
                )
            save_file({str(index): tensor for index, tensor in enumerate(batch)}, file)

    def _ahead(self, count: int) -> list[list[torch.Tensor]]:
        if not (first := list(islice(self._batches, count))):
            raise CouldNotRun("There are no batches. Return at least one.")
        self._batches = chain(first, self._batches)
        return first

    def _epochs(self) -> Iterator[list[torch.Tensor]]:
        """Yields batches until a pass is empty, as the second over a generator is."""
        with users_code("Reading the batches"):
            while (first := next(epoch := iter(self._setup.batches), None)) is not None:
                yield from map(function.tensors_of, chain([first], epoch))


def main(channel: Channel) -> None:
    warnings.simplefilter("ignore")
    logging.getLogger("torch").setLevel(logging.CRITICAL)
    channel.serve_calls(Source(), CheckpointError)
