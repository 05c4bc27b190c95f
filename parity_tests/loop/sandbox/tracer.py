"""One thread of the keeper traces all processes of one run. If it ends, the kernel kills them."""

import ctypes
import os
import signal
import threading
import traceback
from collections import Counter
from concurrent.futures import Future
from contextlib import suppress
from errno import EIO, EPERM
from pathlib import Path

from parity_tests.loop.sandbox.call import Call
from parity_tests.loop.sandbox.files import Files
from parity_tests.loop.sandbox.kernel import error, ptrace
from parity_tests.loop.sandbox.network import Network
from parity_tests.loop.sandbox.table import CALLS
from parity_tests.loop.sandbox.view import View

_CONTINUE, _UNTIL_CALL_ENDS, _GET_MESSAGE, _SEIZE, _LISTEN = 7, 24, 0x4201, 0x4206, 0x4208
_FORK, _VFORK, _CLONE, _EXEC, _SECCOMP, _STOP = 1, 2, 3, 4, 7, 128
_MARK_CALL_ENDS, _KILL_AT_OUR_END = 1, 1 << 20
_EVENTS = sum(1 << event for event in (_FORK, _VFORK, _CLONE, _EXEC, _SECCOMP))
_CALL_ENDED = signal.SIGTRAP | 0x80
_OF_THIS_THREAD = 0x40000000 | 0x20000000  # __WALL and __WNOTHREAD


class Tracer(threading.Thread):
    def __init__(self, pid: int, scratch: bytes, mailbox: bytes, port_for_downloads: int) -> None:
        super().__init__(daemon=True)
        self.seized: Future[None] = Future()
        self.refusals: dict[str, None] = {}  # an ordered set
        self.requests: Counter[str] = Counter()  # how often it has asked for each download
        self.failure = ""
        self._pid = pid
        self._alive = {pid}
        self._family = {pid}  # the dead too, since a parent may signal its child's zombie
        self._is_ending = False
        self._memories: dict[int, int] = {}
        self._unfinished: dict[int, Call] = {}
        view = View(scratch + b"/root", {os.path.dirname(scratch), mailbox})
        files = Files(view, mailbox, self.refuse)
        self._network = Network(view, files, scratch, self._alive, self.refuse, port_for_downloads)
        self._handlers = {
            number: (getattr(part, method), arguments)
            for number, (method, *arguments) in CALLS.items()
            for part in (files, self._network, self)
            if hasattr(part, method)
        }

    def refuse(self, what: str) -> None:
        self.refusals[what] = None

    def end(self) -> None:
        """Returns when every process of the run is dead."""
        self._is_ending = True
        for thread in list(self._alive):
            _kill(thread)
        self.join()

    def run(self) -> None:
        try:
            ptrace(_SEIZE, self._pid, 0, _EVENTS | _MARK_CALL_ENDS | _KILL_AT_OUR_END)
        except OSError as problem:
            self._alive.clear()
            self.seized.set_exception(problem)
            return
        self.seized.set_result(None)
        try:
            with self._network, suppress(ChildProcessError):
                while True:
                    thread, status = os.waitpid(-1, _OF_THIS_THREAD)
                    try:
                        self._serve(thread, status)
                    except ProcessLookupError:  # it was killed meanwhile
                        continue
        except Exception:
            self.failure = traceback.format_exc()
        self._alive.clear()

    def signal(self, call: Call, number: int, is_descriptor: bool = False) -> None:
        """Lets a signal through only if it is for a process, or a group, of the run."""
        target = call.integer(0)
        if is_descriptor:
            fields = Path(f"/proc/{call.thread}/fdinfo/{target}").read_text().split()
            target = int(fields[fields.index("Pid:") + 1]) if "Pid:" in fields else -1
        if call.integer(number) and target and abs(target) not in self._family:
            os.kill(target, 0)  # the process may not exist
            self.refuse(f"a signal to process {target}")
            raise error(EPERM)

    def _serve(self, thread: int, status: int) -> None:
        if not os.WIFSTOPPED(status):
            self._alive.discard(thread)
            self._forget(thread)
            return
        self._alive.add(thread)
        self._family.add(thread)
        if self._is_ending:
            _kill(thread)
            return
        event, received = status >> 16, os.WSTOPSIG(status)
        request, passed_on = _CONTINUE, 0
        if event == _SECCOMP:
            request = _UNTIL_CALL_ENDS if self._begin(thread) else _CONTINUE
        elif received == _CALL_ENDED:
            self._unfinished.pop(thread).end()
        elif event in (_FORK, _VFORK, _CLONE):
            self._family.add(_message(thread))
        elif event == _EXEC:  # the thread that called it now has the process's id
            if (former := _message(thread)) != thread:
                self._alive.discard(former)
                self._forget(former)
            self._forget(thread)
        elif event == _STOP:
            request = _CONTINUE if received == signal.SIGTRAP else _LISTEN
        else:
            passed_on = received
        ptrace(request, thread, 0, passed_on)

    def _begin(self, thread: int) -> bool:
        if thread not in self._memories:
            with suppress(OSError):  # without its memory, each call on a path fails
                self._memories[thread] = os.open(f"/proc/{thread}/mem", os.O_RDWR)
        call = Call(thread, self._memories.get(thread, -1))
        handler, arguments = self._handlers[call.number]
        try:
            handler(call, *arguments)
        except OSError as problem:
            call.answer(-(problem.errno or EIO))
        if is_unfinished := call.begin():
            self._unfinished[thread] = call
        return is_unfinished

    def _forget(self, thread: int) -> None:
        self._unfinished.pop(thread, None)
        if thread in self._memories:
            os.close(self._memories.pop(thread))


def _message(thread: int) -> int:
    message = (ctypes.c_uint64 * 1)()
    ptrace(_GET_MESSAGE, thread, 0, message)
    return int(message[0])


def _kill(thread: int) -> None:
    with suppress(ProcessLookupError):
        os.kill(thread, signal.SIGKILL)
