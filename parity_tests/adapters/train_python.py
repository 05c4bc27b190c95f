"""python -m parity_tests.adapters.train_python AMP_MODULE: one Python side of `train`."""

import hashlib
import importlib
import os
import time
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as distributed
from safetensors.torch import save_file

from parity_tests.adapters.channel import Channel, Refusal, peak_memory, run_child
from python_ref.checkpoint import CheckpointError, save_weights
from python_ref.workloads.settings import Settings
from python_ref.workloads.trainer import Trainer


class WatchedRun(Trainer):
    """Its calls are those of Java's WatchedRun."""

    def describe(self) -> dict[str, Any]:
        return {
            "step": self.steps_done,
            "phases": [phase.name for phase in self.workload.phases],
            "torch": str(torch.__version__),
            "build": torch.__config__.show(),
        }

    def advance(self, steps: int) -> float:
        self._overflowed_here = False
        start = time.perf_counter()
        for _ in range(steps):
            self._last = self.step()
        return time.perf_counter() - start

    def observe(self) -> dict[str, Any]:
        digests = {
            name: hashlib.sha256(tensor.cpu().contiguous().numpy().data).hexdigest()
            for name, tensor in self._tensors().items()
        }
        return {
            "losses": self._last.losses,
            "skipped": self._last.skipped,
            "scale": self.scaler.get_scale(),
            "digests": digests,
            "overflowed_here": self._overflowed_here,
        }

    def export(self, file: str, one: str | None) -> None:
        if one is None:
            save_weights(file, self.workload.model)
        else:
            save_file({"tensor": self._tensors()[one].contiguous()}, file)

    def checkpoint(self, file: str) -> None:
        self.save(file)

    def average(self, parameters: list[torch.Tensor]) -> None:
        gradients = (p.grad for p in parameters if p.grad is not None)
        self._overflowed_here |= not all(gradient.isfinite().all() for gradient in gradients)
        super().average(parameters)

    def _tensors(self) -> dict[str, torch.Tensor]:
        model = self.workload.model
        gradients = {f"{n}.grad": p.grad for n, p in model.named_parameters() if p.grad is not None}
        return model.state_dict() | gradients


class Runs:
    """One after another, so that a process need only start once."""

    peak_memory = staticmethod(peak_memory)

    def __init__(self, amp: str) -> None:
        self._amp = importlib.import_module(amp)

    def start(self, given: dict[str, Any]) -> dict[str, Any]:
        settings = Settings(**given)
        if int(os.environ.get("WORLD_SIZE", "1")) > 1:
            distributed.init_process_group("gloo", timeout=timedelta(seconds=settings.timeout))
        self._run = WatchedRun(settings, self._amp)
        return self._run.describe()

    def __getattr__(self, name: str) -> Any:
        return getattr(self._run, name)


def main(channel: Channel, amp: str) -> None:
    try:
        channel.serve_calls(Runs(amp))
    except CheckpointError as error:
        raise Refusal(str(error)) from None


if __name__ == "__main__":
    run_child(main)
