"""This is a child's end of the conversation with the runner."""

import json
import os
import resource
import sys
from collections.abc import Callable

from parity_tests.errors import CouldNotRun


class Channel:
    """Takes over stdin and stdout, so that whatever a port prints or reads, it cannot interfere."""

    def __init__(self) -> None:
        self._requests = os.fdopen(os.dup(0), "rb")
        self._answers = os.fdopen(os.dup(1), "wb")
        os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
        os.dup2(2, 1)
        sys.stdout = sys.stderr

    def send(self, line: bytes) -> None:
        self._answers.write(line)
        self._answers.flush()

    def serve(self, answer: Callable[[bytes], bytes]) -> None:
        for request in self._requests:
            self.send(answer(request))

    def report(self, result: object, kind: str = "result") -> None:
        """Sends a `Job` a result, a refusal or progress. Python's JSON carries inf and NaN."""
        self.send(json.dumps({"id": 0, kind: result}).encode() + b"\n")

    def serve_calls(self, target: object, *refusals: type[Exception]) -> None:
        """Answers a `Job`'s calls. Of these errors, the runner shows only the message."""
        refusals += (CouldNotRun,)
        for request in self._requests:
            method, *arguments = json.loads(request)
            try:
                self.report(getattr(target, method)(*arguments))
            except refusals as refusal:
                self.report(str(refusal), "refusal")


def peak_memory() -> int:
    """Returns the most bytes that this process has had resident."""
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    return peak if sys.platform == "darwin" else peak << 10
