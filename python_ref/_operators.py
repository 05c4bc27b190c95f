"""This sees each operator that Python calls, before autocast and autograd do.

Those are the calls that Java repeats. torch's own modes would not do: a dispatch mode sees only
what an operator is broken down into, and under a function mode, modules take other paths.
"""

import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from functools import cache
from pathlib import Path
from types import FrameType
from typing import Any, NamedTuple

import torch
from torch import nn

# It is given an operator and its arguments, and returns the result.
Watcher = Callable[[Any, tuple[Any, ...], dict[str, Any]], Any]

_KEY_NAME = "TESTING_ONLY_GenericMode"  # it lies above autocast, and torch leaves it free
_KEY = torch._C._dispatch_key_parse(_KEY_NAME)
_NOT_THE_USERS = ("torch", "python_ref", "contextlib")
_OUR_TRACER = "parity_tests.export.capture"
_thread = threading.local()


@contextmanager
def watching(watcher: Watcher) -> Iterator[None]:
    """Hands this thread's operators to the watcher, whose own calls are not watched."""
    _library()
    outer, _thread.watcher = getattr(_thread, "watcher", None), watcher
    try:
        with torch._C._IncludeDispatchKeyGuard(_KEY):
            yield
    finally:
        _thread.watcher = outer


def unwatched() -> AbstractContextManager[object]:
    return torch._C._ExcludeDispatchKeyGuard(torch._C.DispatchKeySet(_KEY))


def is_watched() -> bool:
    is_on: bool = torch._C._dispatch_tls_is_dispatch_key_included(_KEY)
    return is_on and not torch._C._dispatch_tls_is_dispatch_key_excluded(_KEY)


@cache
def _library() -> torch.library.Library:
    def call(operator: Any, /, *args: Any, **kwargs: Any) -> Any:
        with unwatched():
            if watcher := getattr(_thread, "watcher", None):
                return watcher(operator, args, kwargs)
            return operator(*args, **kwargs)  # libtorch's own threads inherit the key

    library = torch.library.Library("_", "IMPL")
    library.fallback(call, _KEY_NAME)
    return library


class Place(NamedTuple):
    module: str  # such as "encoder.0 (Linear)"
    line: str  # such as "model.py:12"

    def __str__(self) -> str:
        return f"{self.module}, at {self.line}" if self.line else self.module


class Places:
    """It tells where in a model the running code is. A line is never one of torch's own."""

    def __init__(self, model: nn.Module) -> None:
        self._titles = {
            id(module): f"{name or 'the model'} ({type(module).__name__})"
            for name, module in model.named_modules()
        }

    def here(self) -> Place:
        return self.of(sys._getframe(1))

    def of(self, frame: FrameType | None) -> Place:
        """The line is empty where the model has only torch's code."""
        module = line = ""
        outermost = 0
        for depth, caller in enumerate(_callers(frame)):
            if caller.f_code is nn.Module._call_impl.__code__:
                title = self._titles.get(id(caller.f_locals["self"]), "")
                module, outermost = module or title, depth if title else outermost
            elif not line and _is_the_users(caller):
                line, found = f"{Path(caller.f_code.co_filename).name}:{caller.f_lineno}", depth
            if module and line and found < outermost:
                return Place(module, line)
        return Place(module, "") if module else Place("no module", line)


def _callers(frame: FrameType | None) -> Iterator[FrameType]:
    while frame:
        yield frame
        frame = frame.f_back


def _is_the_users(frame: FrameType) -> bool:
    name = str(frame.f_globals.get("__name__"))
    return name.partition(".")[0] not in _NOT_THE_USERS and not name.startswith(_OUR_TRACER)
