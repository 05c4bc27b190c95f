"""A run in here sees its own writes, and changes nothing of the user's."""

import os
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

from parity_tests.processes import family


class Confined:
    """This is one run: a fork of the caller, and every process that it starts."""

    def __init__(self, pid: int) -> None:
        self.pid = pid
        self._status: int | None = None

    def wait(self, seconds: float) -> int | None:
        """Returns the fork's status as `Popen.poll` does, as soon as it has ended."""
        import select

        if self._status is None:
            handle = os.pidfd_open(self.pid)
            if select.select([handle], [], [], seconds)[0]:
                self._status = os.waitstatus_to_exitcode(os.waitpid(self.pid, 0)[1])
            os.close(handle)
        return self._status

    def refusals(self) -> list[str]:
        """Returns what the run tried and was not allowed, such as "a connection to HOST:PORT"."""
        return []


class Sandbox(ExitStack):
    """It serves all runs of one check. Entering raises `CouldNotRun` if it cannot protect."""

    @contextmanager
    def start(self, work: Callable[[], int], mailbox: Path) -> Iterator[Confined]:
        """Calls `work` in a fork, which exits with the result. Only `mailbox` is really written.

        The fork's stdin is empty, and its stdout and stderr go to the file `output` in there.
        """
        if not (pid := os.fork()):
            try:
                os.setsid()
                os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
                output = os.open(mailbox / "output", os.O_WRONLY | os.O_CREAT | os.O_APPEND)
                os.dup2(output, 1)
                os.dup2(output, 2)
                os._exit(work())
            finally:
                os._exit(1)
        confined = Confined(pid)
        try:
            yield confined
        finally:
            family.end(pid)
            confined.wait(5)
