"""A child's private lines to the runner."""

import json
import os
import resource
import sys
import traceback
from collections.abc import Callable
from typing import NoReturn


class Refusal(Exception):
    """The user's input is at fault. The runner shows the message, and nothing else."""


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
        """For our own jobs, which are not subjects. Python's JSON carries inf and NaN."""
        self.send(json.dumps({"id": 0, kind: result}).encode() + b"\n")

    def serve_calls(self, target: object) -> None:
        """Each request is a list: a method of the target, then its arguments."""
        for request in self._requests:
            method, *arguments = json.loads(request)
            try:
                self.report(getattr(target, method)(*arguments))
            except Refusal as refusal:
                self.report(str(refusal), "refusal")


def peak_memory() -> int:
    """This process's, in resident bytes."""
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    return peak if sys.platform == "darwin" else peak << 10


def run_child(main: Callable[..., None]) -> NoReturn:
    """Calls `main(channel, *arguments)`, and ends the process however that went."""
    status, channel = 1, Channel()
    try:
        main(channel, *sys.argv[1:])
        status = 0
    except Refusal as refusal:
        channel.report(str(refusal), "refusal")
    except SystemExit as leaving:
        print(leaving.code, file=sys.stderr)
    except BaseException:
        traceback.print_exc()
    sys.stderr.flush()
    os._exit(status)  # in an orderly shutdown, libtorch's and the JVM's threads can fault or hang
