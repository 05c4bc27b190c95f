"""A child of our own that does one piece of work, and reports in lines of JSON."""

import json
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

from parity_tests.harness.child import Child, Trouble
from parity_tests.harness.errors import CouldNotRun
from parity_tests.harness.subject import describe_tail


class Job:
    def __init__(self, name: str, child: Child) -> None:
        self.name = name
        self._child = child

    def send(self, message: Mapping[str, object]) -> None:
        self._child.send(json.dumps(message).encode() + b"\n")

    def receive(self, patience: float = 120) -> Any:
        try:
            message = json.loads(next(self._child.answers(patience)))
        except Trouble as trouble:
            raise CouldNotRun(f"{self.name} {trouble}.{describe_tail(self._child.tail)}") from None
        if "refused" in message:
            raise CouldNotRun(message["refused"])
        return message


@contextmanager
def start_job(
    name: str, command: Sequence[str], environment: Mapping[str, str] = {}
) -> Iterator[Job]:
    child = Child(command, environment)
    try:
        yield Job(name, child)
    finally:
        child.close()
