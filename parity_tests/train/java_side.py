"""This child is the Java side of `train`."""

import json
from typing import Any

import jpype
import psutil

from parity_tests.errors import CouldNotRun
from parity_tests.processes.channel import Channel, peak_memory
from parity_tests.processes.jvm import java_class

_REFUSALS = (
    "java.io.IOException",
    "java.lang.IllegalArgumentException",
    "ampparity.amp.TooManySkipsException",
)


class JavaSide:
    """Serves one run after another, so that a JVM need only start once."""

    peak_memory = staticmethod(peak_memory)

    def __init__(self, new_trainer: Any, libtorch: str) -> None:
        self._new_trainer, self._libtorch = new_trainer, libtorch or None
        self._trainer: Any = None

    def start(self, settings: dict[str, Any], exported: str | None) -> Any:
        if self._trainer is not None:
            self._trainer.close()
        arguments = [settings.pop("workload")]
        for name, value in (settings | {"libtorch": self._libtorch, "exported": exported}).items():
            if value is not None:  # JSON spells true, Infinity and NaN as Java does
                text = value if isinstance(value, str) else json.dumps(value)
                arguments.append(f"--{name.replace('_', '-')}={text}")
        self._trainer = self._new_trainer(arguments)
        # The kernel says what was loaded, which need not be what was asked for.
        maps = psutil.Process().memory_maps() if psutil.LINUX else []
        libraries = [mapped.path for mapped in maps if mapped.path.endswith("/libtorch_cpu.so")]
        return json.loads(self._trainer.describe()) | {"libraries": libraries}

    def live_pointers(self) -> int:
        return int(jpype.JClass("org.bytedeco.javacpp.Pointer").totalCount())

    def watch(self) -> Any:
        return json.loads(self._trainer.watch())

    def __getattr__(self, name: str) -> Any:
        return getattr(self._trainer, name)


def main(channel: Channel, libtorch: str, *options: str) -> None:
    with java_class("ampparity.workloads.WatchedTrainer", options) as new_trainer:
        try:
            channel.serve_calls(JavaSide(new_trainer, libtorch))
        except tuple(map(jpype.JClass, _REFUSALS)) as error:
            raise CouldNotRun(error.getMessage()) from None
