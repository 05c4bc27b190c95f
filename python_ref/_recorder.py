"""`Recorder`: writes a trace of a training run, for `amp-parity compare`. See docs/traces.md."""

import json
from collections.abc import Iterable
from contextlib import ExitStack
from os import PathLike
from pathlib import Path
from typing import Any, Self, TextIO

import torch
from torch.optim import Optimizer

from python_ref._digest import digest, number, of_bytes, summary

_MOST_NODES = 64


class Recorder:
    """Make it before the first step, and call `record` at the end of each.

    `scaler` may be torch's, ours or None. With `every`, the model's tensors are recorded only at
    every so many steps. `step` is how many are done already.
    """

    def __init__(
        self,
        file: str | PathLike[str] | TextIO,
        model: torch.nn.Module,
        optimizers: Iterable[Optimizer],
        scaler: Any = None,
        *,
        every: int = 1,
        step: int = 0,
    ) -> None:
        if every < 1 or step < 0:
            raise ValueError("every must be at least 1, and step at least 0.")
        self._model, self._scaler, self._every, self._step = model, scaler, every, step
        self._optimizers = [optimizers] if isinstance(optimizers, Optimizer) else list(optimizers)
        self._rates: dict[Optimizer, list[float]] = {}  # of those that have stepped
        self._noted: dict[str, dict[str, Any]] = {"inputs": {}, "tensors": {}}
        self._cleanup = ExitStack()
        if isinstance(file, str | PathLike):
            Path(file).parent.mkdir(parents=True, exist_ok=True)
            file = Path(file).open("w", encoding="utf-8")  # noqa: SIM115 (until close)
            self._cleanup.callback(file.close)
        self._file = file
        for optimizer in self._optimizers:
            self._cleanup.enter_context(optimizer.register_step_pre_hook(self._note_step))
        self._write({
            "format": "amp-parity-trace", "version": 1,
            "libtorch": torch.__version__.partition("+")[0],
            "build": of_bytes(torch.__config__.show().encode()),
            "threads": torch.get_num_threads(),
        })  # fmt: skip
        self._write(self._state() | self._weights())

    def inputs(self, *batch: torch.Tensor) -> None:
        """Adds the inputs of this step."""
        inputs = self._noted["inputs"]
        inputs |= {str(index): summary(t) for index, t in enumerate(batch, len(inputs))}

    def note(self, name: str, tensor: torch.Tensor) -> None:
        """Adds any tensor to this step. A name that comes again gets a number."""
        noted = self._noted["tensors"]
        noted[f"{name} #{len(noted)}" if name in noted else name] = summary(tensor)

    def record(self, *losses: torch.Tensor | float) -> None:
        """Call it after `scaler.update()`, and before the gradients are cleared."""
        self._step += 1
        line = self._state() | {
            "losses": [number(loss.item() if torch.is_tensor(loss) else loss) for loss in losses],
            "skipped": [optimizer not in self._rates for optimizer in self._optimizers],
            "rates": [number(rate) for o in self._optimizers for rate in self._rates.get(o, [])],
            "precision": _precision_of(losses[0]) if losses else None,
            **self._noted,
        }
        if self._step % self._every == 0:
            gradients = ((name, p.grad) for name, p in self._model.named_parameters())
            line["gradients"] = {name: summary(g) for name, g in gradients if g is not None}
            line |= self._weights()
        self._write(line)
        self._rates, self._noted = {}, {"inputs": {}, "tensors": {}}

    def close(self) -> None:
        self._cleanup.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _state(self) -> dict[str, Any]:
        scale = 1.0 if self._scaler is None else float(self._scaler.get_scale())
        return {"step": self._step, "scale": number(scale), "random": digest(torch.get_rng_state())}

    def _weights(self) -> dict[str, Any]:
        return {
            "parameters": {name: summary(t) for name, t in self._model.named_parameters()},
            "buffers": {name: summary(t) for name, t in self._model.named_buffers()},
        }

    def _note_step(self, optimizer: Optimizer, *arguments: object) -> None:
        if not getattr(optimizer, "found_inf", False):  # a fused one is called either way
            self._rates[optimizer] = [float(group["lr"]) for group in optimizer.param_groups]

    def _write(self, line: dict[str, Any]) -> None:
        self._file.write(json.dumps(line, separators=(",", ":")) + "\n")
        self._file.flush()  # so that a killed run leaves all its steps


def _precision_of(loss: torch.Tensor | float) -> str | None:
    """The region is closed by now, but the last operators of the graph still have their dtypes."""
    nodes: list[Any] = [getattr(loss, "grad_fn", None)]
    for node, _ in zip(filter(None, nodes), range(_MOST_NODES), strict=False):
        for metadata in node._input_metadata[:1]:
            if metadata.dtype in (torch.float16, torch.bfloat16):
                return str(metadata.dtype).removeprefix("torch.")
        nodes += (function for function, _ in node.next_functions)
    return None if nodes[0] is None else "float32"
