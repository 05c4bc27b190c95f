"""This prepares a user's model for `train`."""

import json
import logging
import math
import tempfile
from contextlib import ExitStack
from copy import copy
from dataclasses import replace
from pathlib import Path
from typing import Self

from parity_tests.export.command import export_loaded, load
from parity_tests.processes.cache import cache_folder
from parity_tests.processes.job import Job
from parity_tests.train.sides import Sides
from python_ref.workloads.settings import Settings

_MOST_STEPS = 200  # unless more are asked for


class UserModel:
    """Exports the model into a folder for Java, and gives all sides the same batches."""

    def __init__(self, settings: Settings, source: Job, stack: ExitStack, ranks: int = 1) -> None:
        self.folder = Path(stack.enter_context(tempfile.TemporaryDirectory(dir=cache_folder())))
        self.source, self._in_a_step = source, settings.accumulate * ranks
        load(source, settings.workload, settings.seed, settings.threads)
        (self.folder / "optimizer.json").write_text(json.dumps(source.call("optimizer")))
        (self.folder / "batch.json").write_text(json.dumps(source.call("form")))
        for note in export_loaded(source, self.folder / "model.safetensors", settings.precision):
            logging.getLogger("amp-parity").info(note)
        if settings.steps is None:
            batches = source.call("count", _MOST_STEPS * self._in_a_step)
            settings = replace(settings, steps=math.ceil(batches / self._in_a_step))
        self.settings = settings

    def again(self, settings: Settings, source: Job) -> Self:
        """Returns the same exported model, with its batches from their start in a new source."""
        load(source, settings.workload, settings.seed, settings.threads)
        model = copy(self)
        model.settings, model.source = settings, source
        return model

    def feed(self, sides: Sides) -> None:
        """Gives every side the batches of the next step, each rank its share."""
        files = [str(self.folder / f"batch-{number}") for number in range(self._in_a_step)]
        self.source.call("write_batches", files)
        for jobs in sides.jobs.values():
            for rank, job in enumerate(jobs):
                job.call("feed", files[rank :: len(jobs)])
