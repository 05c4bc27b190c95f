"""A job is a child of ours whose methods we call. `Channel.serve_calls` is the other end."""

import json
from collections.abc import Callable, Mapping, Sequence
from contextlib import closing
from typing import Any

from parity_tests.errors import CouldNotRun
from parity_tests.processes.child import Child, Trouble

_PATIENCE = 600.0


class Job(Child):
    def __init__(self, name: str, command: Sequence[str], environment: Mapping[str, str]) -> None:
        super().__init__(command, environment)
        self.name = name

    def ask(self, method: str, *arguments: object) -> None:
        """Returns at once, so that several jobs can work at the same time."""
        self.send(json.dumps([method, *arguments]).encode() + b"\n")
        self.flush()

    def call(self, method: str, *arguments: object, patience: float = _PATIENCE) -> Any:
        self.ask(method, *arguments)
        return self.receive(patience)

    def receive(
        self, patience: float = _PATIENCE, on_progress: Callable[[str], object] = str
    ) -> Any:
        """Returns the next result. Each report of progress before it renews the patience."""
        try:
            while "progress" in (message := json.loads(next(self.answers(patience)))):
                on_progress(message["progress"])
        except Trouble as trouble:
            what = f"hung for {patience:g} s" if trouble.hung else trouble
            raise self.failure(self.name, f"{what}.") from None
        if "refusal" in message:
            raise CouldNotRun(message["refusal"])
        return message["result"]


def start_job(
    name: str, command: Sequence[str], environment: Mapping[str, str] = {}
) -> closing[Job]:
    return closing(Job(name, command, environment))
