"""A user's model in `export` and `train`: the process that exports it and draws its batches."""

import json
import tempfile
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path

from parity_tests.export.command import export_loaded, load
from parity_tests.processes.cache import cache_folder
from parity_tests.processes.job import Job
from parity_tests.train.sides import Plan, Side

_MOST_STEPS = 200  # unless more are asked for


class OwnModel:
    def __init__(self, plan: Plan, source: Job, stack: ExitStack) -> None:
        settings, self._source = plan.settings, source
        self._folder = Path(stack.enter_context(tempfile.TemporaryDirectory(dir=cache_folder())))
        load(source, settings.workload, settings.seed, settings.threads)
        (self._folder / "optimizer.json").write_text(json.dumps(source.call("optimizer")))
        self.notes = export_loaded(source, self._folder / "model.safetensors", settings.precision)
        if settings.steps is None:
            in_a_step = settings.accumulate * plan.ranks
            steps = -(-source.call("count", _MOST_STEPS * in_a_step) // in_a_step)
            settings = replace(settings, steps=steps)
        self.plan = replace(plan, settings=settings, exported=str(self._folder))

    def skip(self, batches: int) -> None:
        self._source.call("skip", batches)

    def feed(self, sides: list[Side]) -> None:
        """Gives every side the batches of the next step, each rank its share."""
        ranks, count = self.plan.ranks, self.plan.ranks * self.plan.settings.accumulate
        files = [str(self._folder / f"batch-{number}") for number in range(count)]
        self._source.call("write_batches", files)
        for side in sides:
            for rank, job in enumerate(side.ranks):
                job.call("feed", files[rank::ranks])

    def mirror(self, sides: list[Side]) -> None:
        """Gives Java the rates and options that torch's scheduler has set."""
        groups = json.dumps(sides[0].ranks[0].call("groups"))
        for side in sides:
            for kind, job in zip(side.kinds, side.ranks, strict=True):
                if kind == "java":
                    job.call("mirror", groups)
