"""A child of our own that does one piece of work, and reports in lines of JSON."""

import json
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

from parity_tests.errors import CouldNotRun
from parity_tests.processes.child import Child, Trouble, describe_tail


class Job:
    def __init__(self, name: str, child: Child) -> None:
        self.name = name
        self._child = child

    def ask(self, method: str, *arguments: object) -> None:
        """Returns at once, so that several jobs can work at the same time."""
        self._child.send(json.dumps([method, *arguments]).encode() + b"\n")
        self._child.flush()

    def call(self, method: str, *arguments: object) -> Any:
        self.ask(method, *arguments)
        return self.receive()

    def kill(self) -> None:
        self._child.kill()

    def receive(self, patience: float = 600) -> Any:
        try:
            message = json.loads(next(self._child.answers(patience)))
        except Trouble as trouble:
            raise CouldNotRun(f"{self.name} {trouble}.{describe_tail(self._child.tail)}") from None
        if "refusal" in message:
            raise CouldNotRun(message["refusal"])
        return message["result"]


@contextmanager
def start_job(
    name: str, command: Sequence[str], environment: Mapping[str, str] = {}
) -> Iterator[Job]:
    child = Child(command, environment)
    try:
        yield Job(name, child)
    finally:
        child.close()
