"""This adds what a torch that was built without CUDA lacks, as the one for macOS does.

To such a torch, a device that is only a number is an error, or is one of another make.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch.jit._builtins import _register_builtin

from parity_tests.loop.patching import replace, returning, wrap

_Device = torch.device


def install() -> None:
    if torch.cuda._is_compiled():
        return
    torch.version.cuda = "12.8"
    replace(torch.backends.cuda, is_built=returning(True))
    replace(
        torch._C,
        _nccl_version=returning(2 << 32 | 27 << 16),
        _nccl_version_suffix=returning(b""),
        _cuda_get_cudnn_benchmark_limit=returning(10),
        _cuda_set_cudnn_benchmark_limit=returning(None),
    )
    wrap(torch._C._nn, "_parse_to", _with_numbers_as_gpus)
    # Modules that have already imported the real type keep it.
    vars(torch)["device"] = _DeviceType("device", (), {"__module__": "torch"})
    _register_builtin(torch.device, "aten::device")


def _with_numbers_as_gpus(original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    if args and type(args[0]) is int:
        args = (f"cuda:{args[0]}", *args[1:])
    if type(kwargs.get("device")) is int:
        kwargs["device"] = f"cuda:{kwargs['device']}"
    return original(*args, **kwargs)


class _DeviceType(type):
    """It passes for `torch.device`, which can be neither changed nor subclassed."""

    def __call__(cls, *args: Any, **kwargs: Any) -> Any:
        return _with_numbers_as_gpus(_Device, *args, **kwargs)

    def __instancecheck__(cls, instance: object) -> bool:
        return isinstance(instance, _Device)

    def __eq__(cls, other: object) -> bool:
        return other is cls or other is _Device

    def __hash__(cls) -> int:
        return hash(_Device)
