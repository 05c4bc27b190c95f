"""`Recorder` writes a trace of a training run, for `amp-parity compare`."""

from collections.abc import Iterable, Mapping
from contextlib import ExitStack
from itertools import count
from os import PathLike
from pathlib import Path
from typing import Any, Self, TextIO

import torch
from torch.optim import Optimizer

from python_ref._detail import Detail
from python_ref._digest import digest, number, of_bytes, summary
from python_ref._files.kinds import TRACE_FORMAT
from python_ref._files.trace import open_trace, text_of

_MOST_NODES = 64


class Recorder:
    """Make it before the first step, and call `record` at the end of each.

    `scaler` may be torch's, ours or None. With `every`, the model's tensors are recorded only at
    every so many steps, and at the last one when the recorder is closed. `step` is how many are
    done already; a trace in the file then goes on from there. Any other file is refused.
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
        self._unsampled: dict[str, Any] | None = None  # the last step, if it lacks the tensors
        self._detailed: set[int] = set()
        self._detail: Detail | None = None  # of the step that is under way
        header = {
            "format": TRACE_FORMAT, "version": 2,
            "libtorch": torch.__version__.partition("+")[0],
            "build": of_bytes(torch.__config__.show().encode()),
            "threads": torch.get_num_threads(),
        }  # fmt: skip
        start = self._state() | self._weights()
        # The file comes last, so that a wrong argument leaves it as it was.
        with ExitStack() as cleanup:
            for optimizer in self._optimizers:
                cleanup.enter_context(optimizer.register_step_pre_hook(self._note_step))
            if isinstance(file, str | PathLike):
                self._file, self._unsampled = open_trace(Path(file), header, start)
                cleanup.enter_context(self._file)
            else:
                self._file = file
                self._write(header)
                self._write(start)
            self._cleanup = cleanup.pop_all()

    def detail(self, step: int) -> Self:
        """Records each operator of the model in that step, so that `compare` can name one.

        Steps count from 1. That step takes longer, and has the same bits. Returns this recorder.
        """
        if step < 1:
            raise ValueError(f"Steps count from 1, so there is no step {step} to record in detail.")
        self._detailed.add(step)
        self._start_detail()
        return self

    def inputs(self, *batch: torch.Tensor | Mapping[str, Any]) -> None:
        """Adds inputs to this step: tensors by their position, and a mapping's by their names."""
        inputs = self._noted["inputs"]
        for part in batch:
            if not isinstance(part, torch.Tensor | Mapping):
                kind = type(part).__name__
                raise TypeError(f"inputs got a {kind}. Call inputs(*tensors) or inputs(mapping).")
            named = part if isinstance(part, Mapping) else {str(len(inputs)): part}
            for name, value in named.items():
                if isinstance(value, torch.Tensor):
                    inputs[_unused(str(name), inputs)] = summary(value)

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
            **self._end_detail(),
        }
        is_sampled = self._step % self._every == 0
        self._write(line | self._gradients() | self._weights() if is_sampled else line)
        self._unsampled = None if is_sampled else line
        self._rates, self._noted = {}, {"inputs": {}, "tensors": {}}
        self._start_detail()

    def close(self) -> None:
        """Writes the last step again with the model's tensors, if it was not sampled."""
        line, self._unsampled = self._unsampled, None
        with self._cleanup:
            self._end_detail()
            if line and not self._rates:  # or else the weights are those of a later step
                gradients = self._gradients()
                is_cleared = not any(g["norm"] for g in gradients["gradients"].values())
                self._write(line | ({} if is_cleared else gradients) | self._weights())

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _start_detail(self) -> None:
        if self._step + 1 in self._detailed and not self._detail:
            self._detail = Detail(self._model)

    def _end_detail(self) -> dict[str, Any]:
        detail, self._detail = self._detail, None
        return {"detail": detail.close()} if detail else {}

    def _state(self) -> dict[str, Any]:
        scale = 1.0 if self._scaler is None else float(self._scaler.get_scale())
        return {"step": self._step, "scale": number(scale), "random": digest(torch.get_rng_state())}

    def _parameters(self) -> dict[str, torch.Tensor]:
        """An optimizer may also train what is not in the model, such as a loss's temperature."""
        named: dict[str, torch.Tensor] = dict(self._model.named_parameters())
        known = set(named.values())
        groups = (group for optimizer in self._optimizers for group in optimizer.param_groups)
        outside = dict.fromkeys(p for group in groups for p in group["params"] if p not in known)
        return named | {f"outside the model #{n}": p for n, p in enumerate(outside, 1)}

    def _gradients(self) -> dict[str, Any]:
        found = ((name, p.grad) for name, p in self._parameters().items())
        return {"gradients": {name: summary(g) for name, g in found if g is not None}}

    def _weights(self) -> dict[str, Any]:
        return {
            "parameters": {name: summary(t) for name, t in self._parameters().items()},
            "buffers": {name: summary(t) for name, t in self._model.named_buffers()},
        }

    def _note_step(self, optimizer: Optimizer, *arguments: object) -> None:
        if not getattr(optimizer, "found_inf", False):  # a fused one is called either way
            self._rates[optimizer] = [float(group["lr"]) for group in optimizer.param_groups]

    def _write(self, line: dict[str, Any]) -> None:
        self._file.write(text_of(line))
        self._file.flush()  # so that a killed run leaves all its steps


def _unused(name: str, taken: Mapping[str, Any]) -> str:
    """Each name is counted by itself, so that the order of a mapping's keys does not matter."""
    numbered = (f"{name} #{times}" if times > 1 else name for times in count(1))
    return next(free for free in numbered if free not in taken)


def _precision_of(loss: torch.Tensor | float) -> str | None:
    """The region is closed by now, but the last operators of the graph still have their dtypes."""
    nodes: list[Any] = [getattr(loss, "grad_fn", None)]
    for node, _ in zip(filter(None, nodes), range(_MOST_NODES), strict=False):
        for metadata in node._input_metadata[:1]:
            if metadata.dtype in (torch.float16, torch.bfloat16):
                return str(metadata.dtype).removeprefix("torch.")
        nodes += (function for function, _ in node.next_functions)
    return None if nodes[0] is None else "float32"
