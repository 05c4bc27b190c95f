"""`autocast` applies the specification to libtorch's raw flags."""

import threading
import warnings
from contextlib import ContextDecorator
from typing import Self

import torch

from python_ref.state.autocast import Autocast, Mode, Region


class autocast(ContextDecorator):
    """Stands in for `torch.autocast`, as a context manager or a decorator."""

    def __init__(
        self,
        device_type: str,
        dtype: torch.dtype | None = None,
        enabled: bool = True,
        cache_enabled: bool | None = None,
    ) -> None:
        if not isinstance(device_type, str):
            raise ValueError(f"device_type must be a string such as 'cpu', not {device_type!r}.")
        if not isinstance(dtype, torch.dtype | None):
            raise TypeError(f"dtype must be a torch.dtype such as torch.float16, not {dtype!r}.")
        if not isinstance(enabled, bool) or not isinstance(cache_enabled, bool | None):
            raise TypeError("enabled and cache_enabled must be True or False.")
        device = torch.device(device_type).type
        self._region = read_flags(device).region(
            device,
            None if dtype is None else _name(dtype),
            enabled,
            cache_enabled,
            has_cuda=device == "cuda" and torch.cuda.is_available(),
        )
        if enabled and not self._region.mode.enabled:
            cause = "CUDA is not available" if device == "cuda" else "use float16 or bfloat16"
            warnings.warn(
                f"Disabling autocast to {self._region.mode.dtype} on {device}: {cause}.",
                stacklevel=2,
            )
        # A stack for each thread, so that a decorated function may recurse and be shared.
        self._outside: dict[int, list[Region]] = {}

    def __enter__(self) -> Self:
        if torch.compiler.is_exporting():
            raise RuntimeError(
                "torch.export would drop this region. Use torch's own autocast in the model."
            )
        inside, outside = read_flags(self._region.device).enter(self._region)
        self._outside.setdefault(threading.get_ident(), []).append(outside)
        write_flags(inside)
        return self

    def __exit__(self, *exception: object) -> None:
        thread = threading.get_ident()
        if thread not in self._outside:
            raise RuntimeError("This region is not open on this thread. Use it in a `with` block.")
        after, clears_cache = read_flags(self._region.device).leave(self._outside[thread].pop())
        if not self._outside[thread]:
            del self._outside[thread]
        write_flags(after)
        if clears_cache:
            torch.clear_autocast_cache()


def _name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def nesting_depth() -> int:
    # libtorch has no getter for it.
    torch.autocast_increment_nesting()
    return torch.autocast_decrement_nesting()


def read_flags(*devices: str) -> Autocast:
    modes = {
        device: Mode(torch.is_autocast_enabled(device), _name(torch.get_autocast_dtype(device)))
        for device in devices
    }
    return Autocast(modes, torch.is_autocast_cache_enabled(), nesting_depth())


def write_flags(state: Autocast) -> None:
    for device, mode in state.modes.items():
        torch.set_autocast_enabled(device, mode.enabled)
        torch.set_autocast_dtype(device, getattr(torch, mode.dtype))
    torch.set_autocast_cache_enabled(state.cache_enabled)
    change = state.depth - nesting_depth()
    for _ in range(change):
        torch.autocast_increment_nesting()
    for _ in range(-change):
        torch.autocast_decrement_nesting()
