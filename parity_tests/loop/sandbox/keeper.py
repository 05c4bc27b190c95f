"""This small process serves all runs of one check, and cleans up even if its parent is killed."""

import fcntl
import os
import pickle
import resource
import select
import shutil
import signal
import socket
import sys
import tempfile
import threading
import zlib
from contextlib import ExitStack, suppress
from pathlib import Path

from parity_tests.loop.sandbox.kernel import handle_of
from parity_tests.loop.sandbox.tracer import Tracer


class Keeper:
    def __init__(self, scratch: str) -> None:
        self._scratch = scratch
        self._tracers: dict[int, Tracer] = {}
        self._secret = os.urandom(16).hex()
        self.downloads = socket.create_server(("127.0.0.1", 0))
        self._port: int = self.downloads.getsockname()[1]

    def hello(self) -> tuple[str, int, str]:
        return self._scratch, self._port, self._secret

    def start(self, pid: int, mailbox: bytes) -> None:
        os.mkdir(scratch := os.fsencode(f"{self._scratch}/{pid}"))
        tracer = self._tracers[pid] = Tracer(pid, scratch, mailbox, self._port)
        tracer.start()
        tracer.seized.result()

    def refusals(self, pid: int) -> list[str]:
        return list(self._tracers[pid].refusals)

    def end(self, pid: int) -> tuple[list[str], str]:
        """Returns the run's refusals, and the traceback if the tracer has failed."""
        if tracer := self._tracers.pop(pid, None):
            tracer.end()
        _delete(f"{self._scratch}/{pid}")
        return (list(tracer.refusals), tracer.failure) if tracer else ([], "")

    def end_all(self) -> None:
        for pid in list(self._tracers):
            self.end(pid)

    def serve_download(self) -> None:
        from parity_tests.loop.sandbox import downloads  # slow to import, and seldom needed

        arguments = self.downloads.accept()[0], self._secret, self._scratch, self._tracers
        threading.Thread(target=downloads.serve, args=arguments, daemon=True).start()


def _delete(folder: str) -> None:
    """Deletes a tree, even if the run has made folders in it that may not be read or written."""
    shutil.rmtree(folder, ignore_errors=True)
    for parent, folders, _ in os.walk(folder):
        for path in (f"{parent}/{name}" for name in folders):
            if not os.path.islink(path):
                os.chmod(path, 0o700)
    shutil.rmtree(folder, ignore_errors=True)


def _new_scratch(temporary: str) -> str:
    """Returns a folder that we keep locked, and deletes those of keepers that were killed."""
    # Another host that shares the temporary folder would not see our lock.
    prefix = f"amp-runs-{zlib.crc32(socket.gethostname().encode()):08x}-"
    for old in Path(temporary).glob(prefix + "?" * 8):
        with suppress(OSError), ExitStack() as stack:
            stack.callback(os.close, handle := os.open(old, os.O_DIRECTORY | os.O_NOFOLLOW))
            if os.fstat(handle).st_uid == os.geteuid() and os.listdir(handle):  # else it may be new
                fcntl.flock(handle, fcntl.LOCK_EX | fcntl.LOCK_NB)
                _delete(str(old))
    scratch = tempfile.mkdtemp(prefix=prefix, dir=temporary)
    with suppress(OSError):  # where nothing can be locked, nothing is deleted above
        fcntl.flock(os.open(scratch, os.O_DIRECTORY), fcntl.LOCK_EX)
    return scratch


def main(parent: int, temporary: str) -> None:
    """Answers each pickled request on stdin with a result or an error."""
    most_files = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    resource.setrlimit(resource.RLIMIT_NOFILE, (most_files, most_files))  # one for each thread
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(1))
    parent_ended = handle_of(parent)  # its other forks may hold our stdin open
    scratch = _new_scratch(os.path.realpath(temporary))
    keeper = Keeper(scratch)
    try:
        while True:
            ready = select.select([parent_ended, sys.stdin, keeper.downloads], [], [])[0]
            if parent_ended in ready:
                return
            if keeper.downloads in ready:
                keeper.serve_download()
            if sys.stdin in ready:
                if (request := pickle.load(sys.stdin.buffer)) is None:
                    return
                try:
                    answer = getattr(keeper, request[0])(*request[1:])
                except OSError as problem:
                    answer = problem
                os.write(sys.stdout.fileno(), pickle.dumps(answer))
    except (EOFError, BrokenPipeError):
        pass  # the parent was killed
    finally:
        keeper.end_all()
        _delete(scratch)
