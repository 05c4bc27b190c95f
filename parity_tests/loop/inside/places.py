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


def keep_telling(tell: Callable[[Place], None], has_ranks: Callable[[], bool]) -> None:
    """Starts a thread that says where this one is, in case it hangs there."""
    watched = threading.get_ident()

    def watch() -> None:
        while True:
            before = time.process_time()
            time.sleep(_INTERVAL)
            is_idle = time.process_time() - before < _IDLE
            if not (frame := sys._current_frames().get(watched)):
                return
            stack = list(traceback.walk_stack(frame))
            tell(Place(_line_in(stack), is_idle and has_ranks() and _joins_ranks(stack)))

    threading.Thread(target=watch, name="amp-parity", daemon=True).start()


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
