"""This starts the keeper, and forks and confines each run."""

import atexit
import os
import pickle
import platform
import select
import signal
import socket
import subprocess
import sys
import tempfile
import threading
import traceback
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any, NoReturn, Self

from parity_tests.errors import CouldNotRun
from parity_tests.loop.sandbox import clients, files, inherited, kernel, libraries, table

# The keeper finds us wherever the caller did, and needs nothing else but the standard library.
_KEEP = f"""import sys; sys.path.append(sys.argv[1])
from {__package__}.keeper import main; main(int(sys.argv[2]), sys.argv[3])"""
_CONFINED = b"\0"
_NO_PROTECTION = (
    "loop spoils its runs on purpose, and starts none here, because it could not keep them from "
    "changing your files: "
)
_WHERE_IT_WORKS = "Run it on Linux 5.13 or later with Landlock enabled, on x86-64 or aarch64."


class Confined:
    """This is one run: a fork of the caller, and every process that it starts."""

    def __init__(self, pid: int, ask: Callable[..., Any]) -> None:
        self.pid = pid
        self._ask = ask
        self._status: int | None = None
        self._last_refusals: list[str] | None = None

    def wait(self, seconds: float) -> int | None:
        """Returns the fork's status as `Popen.poll` does, as soon as it has ended."""
        if self._status is None:
            handle = kernel.handle_of(self.pid)
            try:
                (ended := select.poll()).register(handle)
                if ended.poll(max(seconds, 0) * 1000):
                    self._reap()
            finally:
                os.close(handle)
        return self._status

    def refusals(self) -> list[str]:
        """Returns what the run tried and was not allowed, such as "a connection to HOST:PORT"."""
        last = self._last_refusals
        return list(self._ask("refusals", self.pid) if last is None else last)

    def _reap(self) -> None:
        self._status = os.waitstatus_to_exitcode(os.waitpid(self.pid, 0)[1])

    def _end(self) -> None:
        if self._status is None:
            os.kill(self.pid, signal.SIGKILL)
            self._reap()
        self._last_refusals, failure = self._ask("end", self.pid)
        if failure:
            raise CouldNotRun(f"loop's sandbox failed, which is a bug of ours:\n{failure}")


class Sandbox(ExitStack):
    """It serves all runs of one check. Entering raises `CouldNotRun` if it cannot protect."""

    def __enter__(self) -> Self:
        _check_system()
        self._lock = threading.Lock()
        self._unanswered = 0
        home = str(Path(__file__).parents[3])
        self._keeper = subprocess.Popen(
            [
                sys.executable,
                "-P",
                "-S",
                "-c",
                _KEEP,
                home,
                str(os.getpid()),
                tempfile.gettempdir(),
            ],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            start_new_session=True,  # or a signal to our whole group would end it too
        )
        self.callback(self._dismiss)
        return self

    @property
    def folder(self) -> str:
        """A mailbox in here is deleted however we end."""
        return str(self._ask("hello")[0])

    @contextmanager
    def start(self, work: Callable[[], int], mailbox: Path) -> Iterator[Confined]:
        """Calls `work` in a fork, which exits with the result. Only `mailbox` is really written.

        The fork's stdin is empty, and its stdout and stderr go to the file `output` in there.
        """
        mailbox = mailbox.resolve()
        greeting = self._ask("hello")
        with ExitStack() as stack:
            ours, theirs = map(stack.enter_context, socket.socketpair())
            _flush()  # or the fork would write the same again
            # A KeyboardInterrupt right after the fork would send it back into the caller's stack.
            blocked = signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())
            try:
                if not (pid := os.fork()):
                    _live(lambda: self._confine(ours, theirs, mailbox, *greeting), work, blocked)
                confined = Confined(pid, self._ask)
                stack.callback(confined._end)
            finally:
                signal.pthread_sigmask(signal.SIG_SETMASK, blocked)
            theirs.close()
            self._admit(pid, ours, mailbox)
            yield confined

    def _admit(self, pid: int, line: socket.socket, mailbox: Path) -> None:
        line.recv(1)
        try:
            self._ask("start", pid, os.fsencode(mailbox))
        except OSError as problem:
            raise CouldNotRun(
                f"{_NO_PROTECTION}it may not trace its own child ({problem}). Run it outside any "
                "debugger, with kernel.yama.ptrace_scope at most 1, and let a container ptrace."
            ) from None
        line.send(b"!")
        if (answer := line.recv(4096)) != _CONFINED:
            reason = answer.decode(errors="replace") or "it died"
            raise CouldNotRun(f"{_NO_PROTECTION}confining a run failed ({reason}).")

    def _confine(
        self,
        parents: socket.socket,
        line: socket.socket,
        mailbox: Path,
        scratch: str,
        port: int,
        secret: str,
    ) -> None:
        """This is all that the fork does before the user's code."""
        parents.close()
        try:
            os.setsid()
            kernel.admit_tracer(self._keeper.pid)
            line.send(b"!")
            if not line.recv(1):
                os._exit(1)
            inherited.redirect_streams(mailbox / "output")
            devices = [p for p in map(str, Path("/dev").iterdir()) if p.startswith(files.DEVICES)]
            # In /proc the tracer allows only the process's own files, such as a thread's name.
            kernel.write_only_in([f"{scratch}/{os.getpid()}", str(mailbox), "/proc", *devices])
            kernel.filter_calls(table.seccomp_program())
            inherited.separate(keep=line.fileno())
            atexit._clear()
            for ending in (signal.SIGTERM, signal.SIGHUP):  # the caller may handle them
                signal.signal(ending, signal.SIG_DFL)
            os.environ.update(libraries.VARIABLES)
            os.environ[clients.KEEPER] = f"{port} {secret} {os.getpid()}"
            libraries.adapt_libraries()
        except Exception as problem:
            line.send(repr(problem).encode())
            raise
        line.send(_CONFINED)
        line.close()

    def _ask(self, *request: object) -> Any:
        assert self._keeper.stdin
        assert self._keeper.stdout
        with self._lock:
            try:
                while self._unanswered:  # an interrupt came while we waited
                    pickle.load(self._keeper.stdout)
                    self._unanswered -= 1
                os.write(self._keeper.stdin.fileno(), pickle.dumps(request))
                self._unanswered += 1
                answer = pickle.load(self._keeper.stdout)
                self._unanswered -= 1
            except (EOFError, BrokenPipeError):
                raise CouldNotRun(
                    f"The keeper of loop's sandbox ended with status {self._keeper.wait()}, and "
                    "its runs with it. Check that the temporary folder has room, and try again."
                ) from None
        if isinstance(answer, OSError):
            raise answer
        return answer

    def _dismiss(self) -> None:
        self._keeper.communicate(pickle.dumps(None))


def _check_system() -> None:
    if sys.platform != "linux" or platform.machine() not in kernel.MACHINES or sys.maxsize < 2**32:
        system = f"{platform.system()} on {platform.machine()}"
        raise CouldNotRun(f"{_NO_PROTECTION}this is {system}. {_WHERE_IT_WORKS}")
    try:
        kernel.landlock_version()
    except OSError as problem:
        reason = f"the kernel offers no Landlock ({problem.strerror})"
        raise CouldNotRun(f"{_NO_PROTECTION}{reason}. {_WHERE_IT_WORKS}") from None


def _live(
    confine: Callable[[], None], work: Callable[[], int], blocked: set[int | signal.Signals]
) -> NoReturn:
    """This is the whole life of the fork."""
    status = 1
    try:
        confine()
        signal.pthread_sigmask(signal.SIG_SETMASK, blocked)
        try:
            status = int(work())
        except SystemExit as end:
            status = end.code if isinstance(end.code, int) else int(end.code is not None)
        except BaseException:
            traceback.print_exc()
        _flush()
    finally:
        os._exit(status & 0xFF)


def _flush() -> None:
    for stream in (sys.stdout, sys.stderr, sys.__stdout__, sys.__stderr__):
        with suppress(AttributeError, OSError, ValueError):
            stream.flush()  # type: ignore[union-attr]
