"""This child runs torch's side of the micro-benchmarks. Micro.java has Java's."""

from collections.abc import Callable
from timeit import Timer
from types import SimpleNamespace
from typing import Any

import torch

import python_ref
from parity_tests.processes.channel import Channel


def main(channel: Channel) -> None:
    torch.set_num_threads(1)
    channel.serve_calls(SimpleNamespace(measure=measure))


def measure(benchmark: str, parameters: list[str], milliseconds: int) -> float:
    """Returns the seconds for one call, after a warm-up. The arguments are those of Jmh.java."""
    prepare: Any = {"Micro.unscaleAndUpdate": _unscale, "Micro.autocast": _autocast}[benchmark]
    call = prepare(**dict(zip(parameters[::2], parameters[1::2], strict=True)))
    timer, calls = Timer(call, "gc.enable()"), 1
    while timer.timeit(calls) < milliseconds / 1000:
        calls *= 2
    return timer.timeit(calls) / calls


def _unscale(device: str, tensors: str, size: str, guarded: str = "") -> Callable[[], None]:
    weights = [torch.ones(int(size), device=device).requires_grad_() for _ in range(int(tensors))]
    for weight in weights:
        weight.grad = torch.ones_like(weight)
    optimizer = torch.optim.SGD(weights, lr=1)
    amp: Any = python_ref if guarded else torch.amp  # only the reference has a guard
    guard = {"guarded": guarded == str(True)} if guarded else {}
    scaler = amp.GradScaler(device, -1.0, growth_interval=2**31 - 1, **guard)
    scaler.scale(torch.ones(1, device=device))

    def call() -> None:
        scaler.unscale_(optimizer)
        scaler.update()
        if device != "cpu":  # Java waits too, since it reads the overflow flag
            torch.cuda.synchronize()

    return call


def _autocast(device: str) -> Callable[[], None]:
    def call() -> None:
        with torch.autocast(device, torch.float16):
            pass

    return call
