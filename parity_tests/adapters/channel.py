"""A child's private lines to the runner."""

import os
import sys
import traceback
from collections.abc import Callable
from typing import NoReturn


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


def run_child(main: Callable[..., None]) -> NoReturn:
    """Calls `main(channel, *arguments)`, and ends the process however that went."""
    status = 1
    try:
        main(Channel(), *sys.argv[1:])
        status = 0
    except SystemExit as leaving:
        print(leaving.code, file=sys.stderr)
    except BaseException:
        traceback.print_exc()
    sys.stderr.flush()
    os._exit(status)  # in an orderly shutdown, libtorch's and the JVM's threads can fault or hang
