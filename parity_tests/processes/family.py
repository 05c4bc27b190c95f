"""This is the one way to start a process, so that it and all that it starts end when we do.

That holds even if we get SIGKILL. A watchdog waits for the end of a pipe that only we hold, and
then runs this file as a script.
"""

import os
import signal
import subprocess
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import Any

import psutil

# A shell waits at no cost, where a second Python would slow every start.
_WATCHDOG = 'read leader && { read never; exec "$@" "$leader"; }'


@contextmanager
def started(command: Sequence[str], **options: Any) -> Iterator[subprocess.Popen[Any]]:
    """Does what `subprocess.Popen` does, and ends the whole family on the way out."""
    with subprocess.Popen(
        ["/bin/sh", "-c", _WATCHDOG, "amp-parity-watchdog", sys.executable, "-P", __file__],
        stdin=subprocess.PIPE,
        stdout=subprocess.DEVNULL,
        stderr=subprocess.DEVNULL,
        bufsize=0,
        start_new_session=True,  # or a signal to our whole group would end it too
    ) as watchdog:
        assert watchdog.stdin
        with subprocess.Popen(command, start_new_session=True, **options) as leader:
            try:
                watchdog.stdin.write(b"%d\n" % leader.pid)
                yield leader
            finally:
                end(leader.pid)
                watchdog.kill()


def run(
    command: Sequence[str], timeout: float | None = None, **options: Any
) -> subprocess.CompletedProcess[str]:
    """Runs a command to its end with no input, and returns its output as text."""
    pipes = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    with started(command, errors="replace", **(pipes | options)) as process:
        output = process.communicate(timeout=timeout)
    return subprocess.CompletedProcess(command, process.returncode, *output)


def end(leader: int) -> None:
    """Kills the leader's session, and whatever its members have started in other sessions.

    Its process group is not enough: `timeout` makes another, and torchrun a session for each rank.
    """
    family: set[psutil.Process] = set()
    for pid in psutil.pids():
        with suppress(OSError, psutil.Error):
            if os.getsid(pid) == leader and (member := psutil.Process(pid)) not in family:
                family |= {member, *member.children(recursive=True)}
    with suppress(ProcessLookupError, PermissionError):
        os.killpg(leader, signal.SIGKILL)
    for member in family:
        with suppress(psutil.Error):
            member.kill()


if __name__ == "__main__":
    end(int(sys.argv[1]))
