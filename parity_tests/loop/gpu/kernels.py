"""These kernels compute in float32 and round once, as CUDA's do with 16-bit inputs.

They replace the CPU's own, which are very slow or missing. They stand below autograd and below
any dispatch mode, so both see only 16-bit inputs and outputs.
"""

from collections.abc import Callable
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor
from torch._C import DispatchKey, DispatchKeySet

from parity_tests.loop.patching import register

AUTOCAST = DispatchKeySet(DispatchKey.AutocastCUDA) | DispatchKeySet(DispatchKey.AutocastCPU)
_NARROW = (torch.float16, torch.bfloat16)
_INDICES = {torch.int32, torch.int64}
_ATTENTION = "_scaled_dot_product_flash_attention_for_cpu"
_PRODUCTS = ("mm", "addmm", "bmm", "baddbmm", "addbmm", "mv", "addmv", "dot")
_OTHERS = (
    "convolution", "convolution_backward", _ATTENTION, f"{_ATTENTION}_backward",
    "embedding_dense_backward", "avg_pool3d", "avg_pool3d_backward", "trace",
)  # fmt: skip
# A run in float32 replaces `Tensor.to`.
cast: Callable[[Tensor, torch.dtype], Tensor] = torch._C.TensorBase.to


@cache
def install() -> None:
    """It waits for the first use of the stand-in, so that a loop on the CPU keeps its own bits."""
    kernels: dict[str, Callable[..., Any]] = {
        name: partial(_kernel, name, torch.library.get_kernel(f"aten::{name}", "CPU"))
        for name in (*_PRODUCTS, *_OTHERS)
    }
    register("CPU", kernels, with_keyset=True)


def convert(value: Any, change: Callable[[Tensor], Tensor]) -> Any:
    """Applies `change` to a tensor, or to each tensor in nested lists and tuples."""
    if isinstance(value, list | tuple):
        return type(value)([convert(item, change) for item in value])
    return change(value) if isinstance(value, Tensor) else value


def widened(
    run: Callable[..., Any], /, *args: Any, rounded: int | None = None, **kwargs: Any
) -> Any:
    """Runs in float32, and rounds the first `rounded` results, or all, as the first tensor is."""
    narrow = next(arg.dtype for arg in args if isinstance(arg, Tensor))
    if narrow not in _NARROW:
        return run(*args, **kwargs)
    widen = partial(_recast, narrow, torch.float32)
    result = run(*convert(args, widen), **{k: convert(v, widen) for k, v in kwargs.items()})
    shorten = partial(_recast, torch.float32, narrow)
    if rounded is None:
        return convert(result, shorten)
    return (*convert(result[:rounded], shorten), *result[rounded:])


def _recast(old: torch.dtype, new: torch.dtype, tensor: Tensor) -> Tensor:
    return cast(tensor, new) if tensor.dtype == old else tensor


def _kernel(name: str, original: Any, keys: DispatchKeySet, /, *args: Any, **kwargs: Any) -> Any:
    run = partial(original.call_boxed, keys)
    dtypes = {arg.dtype for arg in args[:3] if isinstance(arg, Tensor)} - _INDICES
    if len(dtypes) > 1 or dtypes.isdisjoint(_NARROW):
        return run(*args, **kwargs)  # with mixed dtypes it raises torch's own error, as CUDA would
    with torch._C._ExcludeDispatchKeyGuard(AUTOCAST), torch._C.DisableTorchFunction():
        # Attention returns the logarithms of its sums too, and those stay in float32.
        return widened(run, *args, rounded=1 if name == _ATTENTION else None, **kwargs)
