"""This is what is done to torch while a user's loop runs. All of it is undone afterwards."""

import random
import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import wraps
from types import FrameType
from typing import Any

import numpy
import torch
from torch.jit._fuser import optimized_execution

from python_ref._autocast import read_flags, write_flags

_DEVICES = ("cpu", "cuda")
_LIBRARIES = {"parity_tests", "python_ref", "torch", *sys.stdlib_module_names}


class Patches(ExitStack):
    """They are undone on leaving. One that someone has kept then only calls through."""

    def wrap(self, owner: object, name: str, around: Callable[..., Any]) -> None:
        """A call of `owner.name(...)` becomes `around(original, ...)`."""
        original, defined = getattr(owner, name), vars(owner).get(name)
        is_active = True

        @wraps(original)
        def patched(*args: Any, **kwargs: Any) -> Any:
            return around(original, *args, **kwargs) if is_active else original(*args, **kwargs)

        @self.callback
        def undo() -> None:
            nonlocal is_active
            is_active = False
            delattr(owner, name) if defined is None else setattr(owner, name, defined)

        setattr(owner, name, patched)


@contextmanager
def repeatable() -> Iterator[None]:
    """Each run starts from the same state, and the caller gets theirs back."""
    with ExitStack() as undo:
        undo.callback(random.setstate, random.getstate())
        undo.callback(numpy.random.set_state, numpy.random.get_state())
        undo.enter_context(torch.random.fork_rng(range(torch.cuda.device_count())))
        undo.callback(torch.set_num_threads, torch.get_num_threads())
        undo.enter_context(torch.enable_grad())
        # A loop that is stopped midway leaves open the regions that it entered by hand.
        undo.callback(torch.clear_autocast_cache)
        undo.callback(write_flags, read_flags(*_DEVICES))
        # A compiler would trace our patches, or keep one run's dtypes for the next.
        undo.enter_context(torch.compiler.set_stance("force_eager"))
        undo.enter_context(optimized_execution(False))
        random.seed(0)
        numpy.random.seed(0)
        torch.manual_seed(0)
        torch.set_num_threads(1)  # some kernels add in the order in which threads finish
        yield


def keep_float32(patches: Patches) -> None:
    """Takes float16 out of the loop, since what underflows in it does depend on the scale.

    Regions cast to float32 and are not disabled, so that they still accept float16 data.
    """
    asked = {device: torch.get_autocast_dtype(device) for device in _DEVICES}

    def set_dtype(original: Callable[..., None], device: str, dtype: torch.dtype) -> None:
        asked[device] = dtype
        original(device, torch.float32)

    def get_dtype(original: Callable[..., torch.dtype], device_type: str) -> torch.dtype:
        return asked.get(device_type) or original(device_type)

    def cast(original: Callable[..., Any], tensor: torch.Tensor, *args: Any, **kwargs: Any) -> Any:
        result = original(tensor, *args, **kwargs)
        if getattr(result, "dtype", None) != torch.float16 or tensor.dtype == torch.float16:
            return result
        return tensor.to(result.device, torch.float32, copy=True)

    patches.wrap(torch, "set_autocast_dtype", set_dtype)
    patches.wrap(torch, "get_autocast_dtype", get_dtype)
    for name in ("half", "to", "type", "type_as"):
        patches.wrap(torch.Tensor, name, cast)


def autocast_caches() -> bool:
    return torch.is_autocast_cache_enabled() and any(map(torch.is_autocast_enabled, _DEVICES))


def users_line(outermost: FrameType) -> str | None:
    """Returns FILE:LINE of the innermost caller under `outermost` that is not in a library."""
    frame: FrameType | None = sys._getframe()
    while frame and frame is not outermost:
        file, module = frame.f_code.co_filename, frame.f_globals.get("__name__", "")
        is_installed = "site-packages" in file or "dist-packages" in file
        if not is_installed and module.partition(".")[0] not in _LIBRARIES:
            return f"{file}:{frame.f_lineno}"
        frame = frame.f_back
    return None
