"""This child is one Python side of `train`."""

import importlib
import io
import json
import os
import time
from contextlib import ExitStack
from datetime import timedelta
from itertools import chain, cycle
from pathlib import Path
from typing import Any

import torch
import torch.distributed as distributed
from safetensors.torch import load_file, save_file
from torch._C._distributed_c10d import FileStore
from torch.utils.data import TensorDataset

from parity_tests.errors import CouldNotRun
from parity_tests.export import function, optimizers
from parity_tests.export.batch import Batch
from parity_tests.processes.channel import Channel, peak_memory
from parity_tests.processes.user_code import users_code
from python_ref import Recorder, TooManySkipsError
from python_ref.checkpoint import CheckpointError, save_weights
from python_ref.workloads.settings import Settings
from python_ref.workloads.trainer import Trainer
from python_ref.workloads.workload import Phase, Workload


class WatchedTrainer(Trainer):
    """Its calls are those of Java's WatchedTrainer."""

    _overflowed = False  # in this rank's gradients, before the ranks average them

    def describe(self) -> dict[str, Any]:
        phases = self.workload.phases
        self._trace, optimizers = io.StringIO(), [phase.optimizer for phase in phases]
        self._recorder = Recorder(
            self._trace, self.workload.model, optimizers, self.scaler, step=self.steps_done
        )
        return {
            "scaler": self.scaler.state_dict(),
            "position": self.position,
            "phases": [phase.name for phase in phases],
            "version": torch.__version__.partition("+")[0],
            "build": torch.__config__.show(),
            "trace": self._new_lines(),
        }

    def detail(self, step: int) -> None:
        self._recorder.detail(step)

    def watch(self) -> dict[str, Any]:
        """Takes a step, and returns how things stand after it."""
        self._overflowed, start = False, time.perf_counter()
        losses = self.step()
        seconds = time.perf_counter() - start
        self._recorder.record(*losses)
        return {"seconds": seconds, "trace": self._new_lines(), "overflowed": self._overflowed}

    def advance(self, steps: int, is_recorded: bool) -> float:
        """Takes so many steps for `bench`, and returns the seconds for each."""
        start = time.perf_counter()
        for _ in range(steps):
            self.watch() if is_recorded else self.step()
        return (time.perf_counter() - start) / steps

    def export(self, file: str, one: str | None) -> None:
        """Writes the weights, or with `one`, that tensor alone."""
        if one is None:
            save_weights(file, self.workload.model)
            return
        model = self.workload.model
        named: dict[str, Any] = dict(model.named_parameters()) | dict(model.named_buffers())
        tensor = named[one] if one in named else named[one.removesuffix(".grad")].grad
        save_file({"tensor": tensor.detach().to_dense().contiguous()}, file)

    def accumulate(self, phase: Phase, batches: list[list[torch.Tensor]]) -> float:
        with ExitStack() as hooks:
            for parameter in phase.module.parameters() if self.ranks > 1 else ():
                if parameter.requires_grad:  # such a hook runs before DDP takes the gradient
                    hooks.enter_context(parameter.register_post_accumulate_grad_hook(self._look))
            return super().accumulate(phase, batches)

    def _look(self, parameter: torch.Tensor) -> None:
        if parameter.grad is not None:
            self._overflowed |= not parameter.grad.to_dense().isfinite().all()

    def _new_lines(self) -> str:
        lines = self._trace.getvalue()
        self._trace.truncate(self._trace.seek(0))
        return lines


class UserModelTrainer(WatchedTrainer):
    """It has no data, since all sides are fed the same batches."""

    def __init__(self, settings: Settings, amp: Any, folder: Path) -> None:
        self._form = json.loads((folder / "batch.json").read_text())
        super().__init__(settings, amp)

    def _build(self) -> Workload:
        self._given = given = function.load(self.settings.workload, self.settings.seed)
        torch.manual_seed(self.settings.seed)  # as Java's starts
        torch.set_num_threads(self.settings.threads)  # whatever the function has set
        no_data = TensorDataset(torch.empty(0))
        phase = Phase("loss", given.model, given.optimizer, self._loss)
        schedulers = [given.scheduler] if given.scheduler else []
        return Workload(given.model, no_data, 0, [phase], schedulers)

    def _loss(self, *batch: torch.Tensor) -> torch.Tensor:
        named = Batch(dict(zip(self._form["names"], batch, strict=True)), self._form["options"])
        loss = next(iter(named.given_to(self._given.model).values()), None)
        if loss is None or loss.numel() != 1 or not loss.requires_grad:
            raise CouldNotRun(
                "The model must return the loss: one value, with a gradient. A Hugging Face "
                "model does so if the batch has labels."
            )
        return loss

    def feed(self, files: list[str]) -> None:
        batches = [
            [tensors[str(i)] for i in range(len(tensors))] for tensors in map(load_file, files)
        ]
        self._batches = ([tensor.clone() for tensor in batch] for batch in cycle(batches))
        self._recorder.inputs(*chain.from_iterable(batches))

    def step(self) -> list[float]:
        with users_code("A step"):
            try:
                return super().step()
            except TooManySkipsError as error:  # which needs no traceback
                raise CouldNotRun(str(error)) from None

    def compile(self) -> None:
        """Has `torch.compile` take over the model for `bench`, which it does in the first step."""
        self._given.model.compile()
        self.step()

    def advance(self, steps: int, is_recorded: bool) -> float:
        """A new shape of batch can make `torch.compile` compile again. Such a turn is repeated."""
        from torch._dynamo.utils import counters  # which is slow to import

        graphs = counters["stats"]["unique_graphs"]
        seconds = super().advance(steps, is_recorded)
        has_compiled = counters["stats"]["unique_graphs"] > graphs
        return self.advance(steps, is_recorded) if has_compiled else seconds

    def groups(self) -> list[dict[str, Any]]:
        return optimizers.groups_of(self._given.optimizer)


class PythonSide:
    """Serves one run after another, so that a process need only start once."""

    peak_memory = staticmethod(peak_memory)

    def __init__(self, amp: str) -> None:
        self._amp = importlib.import_module(amp)

    def start(self, given: dict[str, Any], exported: str | None) -> dict[str, Any]:
        settings = Settings(**given)
        if int(os.environ.get("WORLD_SIZE", "1")) > 1:
            ranks, rank = int(os.environ["WORLD_SIZE"]), int(os.environ["RANK"])
            store = FileStore(os.environ["AMP_PARITY_STORE"], ranks)
            patience = timedelta(seconds=settings.timeout)
            distributed.init_process_group("gloo", None, patience, ranks, rank, store)
        self._trainer = (
            UserModelTrainer(settings, self._amp, Path(exported))
            if exported
            else WatchedTrainer(settings, self._amp)
        )
        return self._trainer.describe()

    def __getattr__(self, name: str) -> Any:
        return getattr(self._trainer, name)


def main(channel: Channel, amp: str) -> None:
    channel.serve_calls(PythonSide(amp), CheckpointError, TooManySkipsError)
