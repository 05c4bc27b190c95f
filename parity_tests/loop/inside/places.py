"""This finds the line of the user's code at which something happens."""

import sys
import threading
import time
import traceback
from collections.abc import Callable, Iterable
from itertools import takewhile
from pathlib import Path
from types import FrameType

from parity_tests.errors import CouldNotRun
from parity_tests.loop.recording import Failure, Line, Place

_OURS = f"{Path(__file__).parents[2]}/"
_LAUNCH = f"{__package__}.launch"
_PLUMBING = {"parity_tests", "python_ref", "torch", *sys.stdlib_module_names}
_JOINING_RANKS = ("torch.distributed", "torch.nn.parallel", "torch.autograd")
_INTERVAL, _IDLE = 0.5, 0.005  # seconds between two looks, and of processor time in them

Stack = list[tuple[FrameType, int]]  # the innermost comes first


def users_line() -> Line:
    return _line_in(traceback.walk_stack(sys._getframe()))


def library_line() -> Line:
    """Returns the line of the installed package that the user's line has called, if it has."""
    stack = list(traceback.walk_stack(sys._getframe()))
    innermost = next(filter(None, (_line_in([entry]) for entry in stack)), None)
    return None if innermost == _line_in(stack) else innermost


def failure_of(error: BaseException, *, has_ranks: bool) -> Failure:
    if isinstance(error, CouldNotRun):
        return Failure("could not be loaded", str(error))
    whole = traceback.TracebackException.from_exception(error)
    hidden = (_OURS, "<frozen runpy>")
    whole.stack[:] = (frame for frame in whole.stack if not frame.filename.startswith(hidden))
    message = f"{type(error).__name__}: {error}".splitlines()[0].removesuffix(": ")
    stack = list(traceback.walk_tb(error.__traceback__))[::-1]
    is_between_ranks = has_ranks and _joins_ranks(stack)
    details = "".join(whole.format(chain=False))[-6000:]
    return Failure(f"raised {message}", details, _line_in(stack), False, is_between_ranks)


class Lookout(threading.Thread):
    """It keeps saying where the thread that made it is, in case that hangs there."""

    def __init__(self, tell: Callable[[Place], None], has_ranks: Callable[[], bool]) -> None:
        super().__init__(name="amp-parity", daemon=True)
        self._tell, self._has_ranks = tell, has_ranks
        self._watched, self._is_dismissed = threading.get_ident(), threading.Event()

    def run(self) -> None:
        before = time.process_time()
        while not self._is_dismissed.wait(_INTERVAL):
            self._look(is_idle=time.process_time() - before < _IDLE)
            before = time.process_time()

    def dismiss(self) -> None:
        """A thread that frees a tensor while Python shuts down aborts the process."""
        self._is_dismissed.set()
        self.join()

    def _look(self, *, is_idle: bool) -> None:
        """The frames are let go at once, since they would keep the script's objects alive."""
        if frame := sys._current_frames().get(self._watched):
            stack = list(traceback.walk_stack(frame))
            waits = is_idle and self._has_ranks() and _joins_ranks(stack)
            self._tell(Place(_line_in(stack), waits))


def _line_in(stack: Iterable[tuple[FrameType, int]]) -> Line:
    """An installed package is named only if all of the loop is installed."""
    installed = None
    for frame, number in takewhile(lambda entry: _module(entry[0]) != _LAUNCH, stack):
        file = frame.f_code.co_filename
        if _module(frame).partition(".")[0] in _PLUMBING or file.startswith("<"):
            continue
        if "site-packages" not in file and "dist-packages" not in file:
            return f"{file}:{number}"
        installed = installed or f"{file}:{number}"
    return installed


def _joins_ranks(stack: Stack) -> bool:
    modules = (_module(frame) for frame, _ in stack)
    innermost = next((name for name in modules if not name.startswith("parity_tests")), "")
    return innermost.startswith(_JOINING_RANKS)


def _module(frame: FrameType) -> str:
    return str(frame.f_globals.get("__name__"))
