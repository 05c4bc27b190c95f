"""torch's side of the micro-benchmarks. Micro.java has ours."""

import time
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch.amp.grad_scaler import GradScaler

import python_ref


def measure(benchmark: str, parameters: dict[str, str], milliseconds: int) -> float:
    """The seconds for one call, after a warm-up of the same length."""
    call = {"Micro.unscaleAndUpdate": _unscale_and_update, "Micro.autocast": _autocast}[benchmark](
        parameters
    )
    _round(call, milliseconds / 1000)
    return _round(call, milliseconds / 1000)


def _round(call: Callable[[], None], seconds: float) -> float:
    calls, batch, start = 0, 1, time.perf_counter()
    while (spent := time.perf_counter() - start) < seconds:
        for _ in range(batch):
            call()
        calls += batch
        batch *= 2 if spent < seconds / 20 else 1  # so that reading the clock costs nothing
    return spent / calls


def _unscale_and_update(parameters: dict[str, str]) -> Callable[[], None]:
    device = parameters["device"]
    weights = [
        torch.ones(int(parameters["size"]), device=device, requires_grad=True)
        for _ in range(int(parameters["tensors"]))
    ]
    for weight in weights:
        weight.grad = torch.ones_like(weight)
    optimizer = torch.optim.SGD(weights, lr=1)
    kind: Any = GradScaler
    if "guarded" in parameters:  # which only the reference can be
        kind = partial(python_ref.GradScaler, guarded=parameters["guarded"] == "True")
    scaler = kind(device, -1.0, growth_interval=2**31 - 1)
    scaler.scale(torch.ones(1, device=device))

    def call() -> None:
        scaler.unscale_(optimizer)
        scaler.update()

    def call_and_wait() -> None:  # as Java does, which reads the overflow flag
        call()
        torch.cuda.synchronize()

    return call if device == "cpu" else call_and_wait


def _autocast(parameters: dict[str, str]) -> Callable[[], None]:
    device = parameters["device"]

    def call() -> None:
        with torch.autocast(device, torch.float16):
            pass

    return call
