"""This child is one Python side of `train`."""

import importlib
import io
import os
import time
from collections.abc import Iterator
from contextlib import ExitStack
from datetime import timedelta
from itertools import chain, cycle
from typing import Any

import torch
import torch.distributed as distributed
from safetensors.torch import load_file, save_file
from torch._C._distributed_c10d import FileStore
from torch.utils.data import TensorDataset

from parity_tests.errors import CouldNotRun
from parity_tests.export import function, optimizers
from parity_tests.processes.channel import Channel, peak_memory
from parity_tests.processes.user_code import users_code
from python_ref import Recorder, TooManySkipsError
from python_ref.checkpoint import CheckpointError, save_weights
from python_ref.workloads.settings import Settings
from python_ref.workloads.trainer import Result, Trainer
from python_ref.workloads.workload import Phase, Workload


class WatchedRun(Trainer):
    """Its calls are those of Java's WatchedRun."""

    _overflowed_here = False

    def describe(self) -> dict[str, Any]:
        self._trace = io.StringIO()
        self._recorder = Recorder(
            self._trace, self.workload.model, self._optimizers, self.scaler, step=self.steps_done
        )
        scaler = self.scaler.state_dict()
        return {
            "scaler": {
                k.replace("scale", "init_scale"): v for k, v in scaler.items() if k[0] != "_"
            },
            "step": self.steps_done,
            "position": self.position,
            "phases": [phase.name for phase in self.workload.phases],
            "torch": str(torch.__version__),
            "build": torch.__config__.show(),
            "trace": self._new_lines(),
        }

    def advance(self, steps: int) -> float:
        self._overflowed_here = False
        start = time.perf_counter()
        for _ in range(steps):
            self._last = self.step()
        return time.perf_counter() - start

    def observe(self) -> dict[str, Any]:
        self._recorder.record(*self._last.losses)
        return {"trace": self._new_lines(), "overflowed_here": self._overflowed_here}

    def record(self, steps: int) -> float:
        """The seconds for so many steps, each of them recorded."""
        start = time.perf_counter()
        for _ in range(steps):
            self._recorder.record(*self.step().losses)
            self._new_lines()
        return time.perf_counter() - start

    def export(self, file: str, one: str | None) -> None:
        if one is None:
            save_weights(file, self.workload.model)
            return
        model = self.workload.model
        named: dict[str, Any] = dict(model.named_parameters()) | dict(model.named_buffers())
        tensor = named[one] if one in named else named[one.removesuffix(".grad")].grad
        save_file({"tensor": tensor.detach().to_dense().contiguous()}, file)

    def checkpoint(self, file: str) -> None:
        self.save(file)

    def accumulate(self, phase: Phase, batches: list[list[torch.Tensor]]) -> float:
        with ExitStack() as hooks:
            for parameter in phase.module.parameters() if self.ranks > 1 else ():
                if parameter.requires_grad:  # such a hook runs before DDP takes the gradient
                    hooks.enter_context(parameter.register_post_accumulate_grad_hook(self._look))
            return super().accumulate(phase, batches)

    def _look(self, parameter: torch.Tensor) -> None:
        if parameter.grad is not None:
            self._overflowed_here |= not parameter.grad.to_dense().isfinite().all()

    @property
    def _optimizers(self) -> list[torch.optim.Optimizer]:
        return [phase.optimizer for phase in self.workload.phases]

    def _new_lines(self) -> str:
        lines = self._trace.getvalue()
        self._trace.truncate(self._trace.seek(0))
        return lines


class OwnRun(WatchedRun):
    """Of a user's model. All sides are fed the same batches."""

    def _build(self) -> Workload:
        self._own = own = function.load(self.settings.workload, self.settings.seed)
        torch.manual_seed(self.settings.seed)  # as Java's starts
        torch.set_num_threads(self.settings.threads)  # whatever the function has set
        no_data = TensorDataset(torch.empty(0))
        phase = Phase("loss", own.model, own.optimizer, self._loss)
        return Workload(own.model, no_data, 0, [phase], [own.scheduler] if own.scheduler else [])

    def _loss(self, *batch: torch.Tensor) -> torch.Tensor:
        outputs = function.outputs_of(self._own.model(*batch))
        if not outputs or outputs[0].numel() != 1 or not outputs[0].requires_grad:
            raise CouldNotRun("model(*batch) must return the loss: one value, with a gradient.")
        return outputs[0]

    def _draw_batches(self) -> Iterator[list[torch.Tensor]]:
        return iter([])

    def feed(self, files: list[str]) -> None:
        batches = [
            [tensors[str(i)] for i in range(len(tensors))] for tensors in map(load_file, files)
        ]
        self._batches = ([tensor.clone() for tensor in batch] for batch in cycle(batches))
        self._recorder.inputs(*chain.from_iterable(batches))

    def step(self) -> Result:
        with users_code("A step"):
            try:
                return super().step()
            except TooManySkipsError as error:  # which needs no traceback
                raise CouldNotRun(str(error)) from None

    def groups(self) -> list[dict[str, Any]]:
        return optimizers.groups_of(self._own.optimizer)


class Runs:
    """One after another, so that a process need only start once."""

    peak_memory = staticmethod(peak_memory)

    def __init__(self, amp: str) -> None:
        self._amp = importlib.import_module(amp)

    def start(self, given: dict[str, Any]) -> dict[str, Any]:
        settings = Settings(**given)
        if int(os.environ.get("WORLD_SIZE", "1")) > 1:
            ranks, rank = int(os.environ["WORLD_SIZE"]), int(os.environ["RANK"])
            store = FileStore(os.environ["AMP_PARITY_STORE"], ranks)
            patience = timedelta(seconds=settings.timeout)
            distributed.init_process_group("gloo", None, patience, ranks, rank, store)
        self._run = (OwnRun if settings.is_own else WatchedRun)(settings, self._amp)
        return self._run.describe()

    def __getattr__(self, name: str) -> Any:
        return getattr(self._run, name)


def main(channel: Channel, amp: str) -> None:
    channel.serve_calls(Runs(amp), CheckpointError, TooManySkipsError)
