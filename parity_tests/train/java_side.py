"""This child is the Java side of `train`."""

import json
from typing import Any

import jpype
import psutil

from parity_tests.errors import CouldNotRun
from parity_tests.processes.channel import Channel, peak_memory
from parity_tests.processes.jvm import java_class


class Runs:
    """One after another, so that a JVM need only start once."""

    peak_memory = staticmethod(peak_memory)

    def __init__(self, new_run: Any) -> None:
        self._new_run = new_run
        self._run: Any = None

    def start(self, arguments: list[str]) -> Any:
        if self._run is not None:
            self._run.close()
        self._run = self._new_run(arguments)
        return json.loads(self._run.describe()) | {"libraries": _loaded_libtorch()}

    def __getattr__(self, name: str) -> Any:
        return getattr(self._run, name)

    def advance(self, steps: int) -> float:
        return float(self._run.advance(steps))

    def record(self, steps: int) -> float:
        return float(self._run.record(steps))

    def observe(self) -> Any:
        return json.loads(self._run.observe())


def _loaded_libtorch() -> list[str]:
    """By the kernel's account, and not by what was asked for."""
    maps = psutil.Process().memory_maps() if psutil.LINUX else []
    return [mapped.path for mapped in maps if mapped.path.endswith("/libtorch_cpu.so")]


def main(channel: Channel, *options: str) -> None:
    with java_class("ampparity.workloads.WatchedRun", options) as new_run:
        refusals = (
            "java.io.IOException",
            "java.lang.IllegalArgumentException",
            "ampparity.amp.TooManySkipsException",
        )
        try:
            channel.serve_calls(Runs(new_run))
        except tuple(map(jpype.JClass, refusals)) as error:
            raise CouldNotRun(error.getMessage()) from None
