"""This takes 16-bit floats out of a run, since what underflows in them depends on the scale."""

import sys
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.jit._builtins import _register_builtin

from parity_tests.loop.inside.patches import SIXTEEN_BITS
from parity_tests.loop.patching import wrap

_CASTS = ("half", "bfloat16", "to", "type", "type_as", "cuda")
_FILLS = ("empty", "zeros", "ones", "full")
_FACTORIES = (
    *(f"{kind}{like}" for kind in (*_FILLS, "rand", "randn") for like in ("", "_like")),
    *("tensor", "as_tensor", "arange", "linspace", "eye"),
)
_KEEPERS_OF_BITS = (
    "torch._utils", "torch._tensor", "torch.serialization", "torch.multiprocessing", "safetensors",
)  # fmt: skip


def keep_float32() -> None:
    """Regions cast to float32 and are not disabled, so that they still accept float16 data."""
    asked = {device: torch.get_autocast_dtype(device) for device in ("cpu", "cuda")}

    for device in asked:  # for a loop that turns autocast on without a region
        torch.set_autocast_dtype(device, torch.float32)

    def set_dtype(original: Callable[..., None], device: str, dtype: torch.dtype) -> None:
        asked[device] = dtype
        original(device, torch.float32)

    def get_dtype(original: Callable[..., torch.dtype], device_type: str) -> torch.dtype:
        return asked.get(device_type) or original(device_type)

    wrap(torch, "set_autocast_dtype", set_dtype)
    wrap(torch, "get_autocast_dtype", get_dtype)
    wrap(torch, "set_default_dtype", lambda original, dtype: original(_widened(dtype)))
    for name in ("register_parameter", "register_buffer"):
        wrap(torch.nn.Module, name, _register)
    for name in _CASTS:
        wrap(Tensor, name, _cast)
    for name in (*_FILLS, "tensor"):
        wrap(Tensor, f"new_{name}", _make)
    for name in _FACTORIES:
        wrap(torch, name, _make)
        _register_builtin(getattr(torch, name), f"aten::{name}")  # for TorchScript


def _widened(dtype: Any) -> Any:
    return torch.float32 if dtype in SIXTEEN_BITS else dtype


def _cast(original: Callable[..., Any], tensor: Tensor, *args: Any, **kwargs: Any) -> Any:
    result = original(tensor, *args, **kwargs)
    if getattr(result, "dtype", None) not in SIXTEEN_BITS or _needs_its_bits():
        return result
    return tensor.to(result.device, torch.float32, copy=True)


def _make(original: Callable[..., Tensor], /, *args: Any, **kwargs: Any) -> Tensor:
    if kwargs.get("dtype") in SIXTEEN_BITS and not _needs_its_bits():
        kwargs["dtype"] = torch.float32
    return original(*args, **kwargs)


def _register(original: Callable[..., None], module: Any, /, *args: Any, **kwargs: Any) -> None:
    """This catches the weights that are loaded in 16 bits."""
    for tensor in (*args, *kwargs.values()):
        if isinstance(tensor, Tensor) and tensor.dtype in SIXTEEN_BITS and tensor.is_leaf:
            tensor.data = tensor.data.float()
    original(module, *args, **kwargs)


def _needs_its_bits() -> bool:
    """Code that loads, copies or shares a tensor needs the very dtype that it asks for."""
    caller = sys._getframe()
    while caller.f_back and str(caller.f_globals.get("__name__")).startswith("parity_tests."):
        caller = caller.f_back
    return str(caller.f_globals.get("__name__")).startswith(_KEEPERS_OF_BITS)
