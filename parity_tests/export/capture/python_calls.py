"""This watches the Python code of a call for what no operator shows: chance, time and hooks."""

import gc
import os
import random
import sys
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from types import CodeType, FrameType
from typing import Any

import numpy
import torch

from parity_tests.export.capture.python_state import State, is_library
from parity_tests.export.capture.tape import Shared, Tape

_DRAW = "Java cannot draw the same numbers. Draw them with torch.rand, or switch that part off."
_CLOCKS = {
    getattr(time, f"{name}{unit}")
    for name in ("time", "monotonic", "perf_counter", "process_time")
    for unit in ("", "_ns")
}


class Calls:
    """It shows the state the globals of each function that runs."""

    def __init__(self, shared: Shared, state: State) -> None:
        self._places, self._state = shared.places, state
        self._is_users: dict[CodeType, bool] = {}

    @contextmanager
    def watched(self, tape: Tape) -> Iterator[None]:
        def refuse(deed: str, fix: str, frame: FrameType | None) -> None:
            tape.refuse(deed, fix, self._places.of(frame))

        def look_at_numpy(frame: FrameType | None) -> None:
            if _numpys_state() != numpys:
                refuse("draws from NumPy's random generator", _DRAW, frame)

        def see(frame: FrameType, event: str, function: Any) -> None:
            is_users = self._is_users.get(frame.f_code)
            if is_users is None:
                is_users = self._meet(frame)
            if event == "c_call":
                owner = function.__self__
                if isinstance(owner, random.Random) or function is os.urandom:
                    refuse("draws from Python's random generator", _DRAW, frame)
                elif type(owner) is torch.Generator and "seed" in function.__name__:
                    refuse("seeds a generator", "Seed it once, in your loop.", frame)
                elif is_users and function in _CLOCKS:
                    refuse("reads the clock", "Do that in your training loop.", frame)
                elif isinstance(owner, torch.autograd.graph.Node) and "hook" in function.__name__:
                    refuse("puts a hook on the backward pass", "Take the hook out.", frame)
            elif is_users and event == "return" and "random" in frame.f_code.co_names:
                look_at_numpy(frame)  # its functions are compiled, and so their calls are unseen

        numpys = _numpys_state()
        with ExitStack() as undo:
            if gc.isenabled():  # its callbacks and finalizers are not the model's code
                gc.disable()
                undo.callback(gc.enable)
            undo.callback(sys.setprofile, sys.getprofile())
            sys.setprofile(see)
            yield
        look_at_numpy(None)

    def _meet(self, frame: FrameType) -> bool:
        code = frame.f_code
        is_users = not is_library(frame.f_globals.get("__name__")) and code.co_name != "<module>"
        if is_users:
            self._state.watch_globals(frame.f_globals, code.co_names)
        self._is_users[code] = is_users
        return is_users


def _numpys_state() -> tuple[Any, ...]:
    _, key, *position = numpy.random.get_state()
    return key.tobytes(), *position  # type: ignore[attr-defined]
