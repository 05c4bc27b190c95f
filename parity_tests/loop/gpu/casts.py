"""This gives a CUDA region CUDA's own casts and refusals, although its tensors are on the CPU.

torch sends only CUDA tensors to the dispatch key of CUDA's autocast. We send every tensor there,
and put our kernels in the place of torch's. The region's flags stay torch's own, and so does the
cache of cast weights.
"""

from collections.abc import Callable
from functools import cache, partial
from typing import Any

import numpy
import torch
from torch import Tensor
from torch._C import DispatchKey, DispatchKeySet, _ExcludeDispatchKeyGuard

from parity_tests.loop.gpu import places
from parity_tests.loop.gpu.kernels import AUTOCAST, cast, convert, widened
from parity_tests.loop.patching import operator, register, wrap
from python_ref.state.operators import Rule, rules

_KEY = DispatchKey.AutocastCUDA
_CASTABLE = (torch.float32, torch.float16, torch.bfloat16)
# These are told to compute in float32, unless the caller has named a dtype.
_TOLD_A_DTYPE = {
    "sum", "prod", "cumsum", "cumprod", "softmax", "log_softmax", "linalg_vector_norm",
    "linalg_matrix_norm",
}  # fmt: skip
_RECURRENT = ("lstm", "gru", "rnn_tanh", "rnn_relu")
# A run in float32 replaces these two in `torch`, and tells the script another dtype.
_get_dtype, _set_dtype = torch._C.get_autocast_dtype, torch._C.set_autocast_dtype
_set_enabled = torch._C.set_autocast_enabled
_is_on_cpu = torch._C.TensorBase.is_cpu.__get__  # type: ignore[attr-defined]


class Refused(RuntimeError):
    """CUDA would raise an error here, although the CPU would not."""


def install() -> None:
    wrap(torch, "set_autocast_enabled", _switch)


def refuse(message: str) -> None:
    """Raises, except in a run that only pretends to be in 16 bits."""
    if torch.get_autocast_dtype("cuda") == _get_dtype("cuda"):
        raise Refused(message)


def _switch(original: Callable[..., None], *args: Any, **kwargs: Any) -> None:
    original(*args, **kwargs)
    if torch.is_autocast_enabled("cuda"):
        _register_rules()
        places.note_region()
        torch._C._dispatch_tls_set_dispatch_key_included(_KEY, True)  # for this thread


@cache
def _register_rules() -> None:
    kernels = {}
    for name, rule in rules("cuda", torch.__version__).items():
        is_told = name.partition(".")[0] in _TOLD_A_DTYPE
        kernels[name] = _kernel(name, _told_float32 if is_told else _BY_RULE[rule])
    for name in _RECURRENT:
        kernels |= {f"{name}.{x}": _kernel(f"{name}.{x}", _as_cudnn) for x in ("input", "data")}
    for kind in ("fft", "ifft", "rfft", "ihfft"):
        for name in (f"fft_{kind}", f"fft_{kind}2", f"fft_{kind}n"):
            kernels[name] = _kernel(name, _as_cufft)
    register(_KEY.name, kernels)
    register("CompositeImplicitAutograd", {"_convolution.deprecated": _catch_cast})


def _kernel(name: str, rule: Callable[..., Any]) -> Callable[..., Any]:
    overload = cache(partial(operator, name))

    def kernel(*args: Any, **kwargs: Any) -> Any:
        with torch._C.DisableTorchFunction():
            if places.are_left_on_the_host(args):
                with _ExcludeDispatchKeyGuard(DispatchKeySet(_KEY)):
                    return places.put(overload()(*args, **kwargs), places.HOST)
            with _ExcludeDispatchKeyGuard(AUTOCAST):
                return rule(overload(), *args, **kwargs)

    return kernel


def _is_castable(value: object) -> bool:
    return isinstance(value, Tensor) and value.dtype in _CASTABLE and _is_on_cpu(value)


def _run_in(dtype: torch.dtype, run: Any, /, *args: Any, **kwargs: Any) -> Any:
    def to_dtype(tensor: Tensor) -> Tensor:
        if tensor.dtype == dtype or not _is_castable(tensor):
            return tensor
        is_weight = tensor.requires_grad and tensor.is_leaf and tensor.dtype == torch.float32
        may_be_cached = is_weight and not torch._C._is_tracing()  # a trace would record our detour
        return _cached_cast(tensor, dtype) if may_be_cached else cast(tensor, dtype)

    return run(*convert(args, to_dtype), **{k: convert(v, to_dtype) for k, v in kwargs.items()})


def _in_low_precision(run: Any, /, *args: Any, **kwargs: Any) -> Any:
    return _run_in(_get_dtype("cuda"), run, *args, **kwargs)


def _in_widest(run: Any, /, *args: Any, **kwargs: Any) -> Any:
    widest = _get_dtype("cuda")
    # torch does not look at optional tensors, such as the bias of `bilinear`.
    for arg, formal in zip(args, run._schema.arguments, strict=False):
        if _is_castable(arg) and formal.type.kind() == "TensorType":
            if torch.float32 in (widest, arg.dtype):
                widest = torch.float32
            elif arg.dtype != widest:
                refuse(
                    f"CUDA refuses a {arg.dtype} input to {run.__name__} in a region of {widest}. "
                    "Cast it to float32 first."
                )
    return _run_in(widest, run, *args, **kwargs)


def _told_float32(run: Any, /, *args: Any, **kwargs: Any) -> Any:
    is_named = kwargs.get("dtype") or any(isinstance(arg, torch.dtype) for arg in args)
    if _is_castable(args[0]) and not is_named:
        kwargs["dtype"] = torch.float32
    return run(*args, **kwargs)


def _refused(run: Any, /, *args: Any, **kwargs: Any) -> Any:
    refuse(
        "CUDA refuses binary_cross_entropy and BCELoss in an autocast region. Give the logits to "
        "binary_cross_entropy_with_logits or BCEWithLogitsLoss, with no sigmoid before it."
    )
    return _run_in(torch.float32, run, *args, **kwargs)


def _as_cudnn(run: Any, /, *args: Any) -> Any:
    """cuDNN runs a recurrent layer in float16, even in a region of bfloat16."""
    dtype = torch.float32 if _get_dtype("cuda") == torch.float32 else torch.float16
    rounded = convert(args, lambda tensor: cast(tensor, dtype) if _is_castable(tensor) else tensor)
    return widened(run, *rounded)


def _as_cufft(run: Any, signal: Tensor, sizes: Any = None, dims: Any = None, *rest: Any) -> Any:
    """cuFFT takes float16 if each size is a power of 2. Here the result is in complex64."""
    if dims is None:
        dims = run._schema.arguments[2].default_value
    if signal.dtype in (torch.float16, torch.bfloat16):
        axes = range(signal.dim()) if dims is None else numpy.ravel(dims)
        lengths = numpy.ravel(sizes) if sizes else [signal.shape[axis] for axis in axes]
        if signal.dtype == torch.bfloat16 or any(n > 0 and n & (n - 1) for n in lengths):
            refuse(
                "CUDA refuses a Fourier transform in bfloat16, and in float16 unless each size is "
                "a power of 2. Cast its input with float()."
            )
        signal = cast(signal, torch.float32)
    return run(signal, sizes, dims, *rest)


_BY_RULE: dict[Rule, Callable[..., Any]] = {
    Rule.LOW_PRECISION: _in_low_precision,
    Rule.FLOAT32: partial(_run_in, torch.float32),
    Rule.WIDEST: _in_widest,
    Rule.REFUSED: _refused,
}


def _cached_cast(weight: Tensor, dtype: torch.dtype) -> Tensor:
    """Casts through torch's own cache, whose ways differ from version to version.

    The cache has no door in Python. So the CPU's autocast casts the weight for an operator that is
    out of use, and `_catch_cast` hands the cast back.
    """
    before = _get_dtype("cpu")
    _set_dtype("cpu", dtype)
    _set_enabled("cpu", True)
    try:
        caught: Tensor = torch.ops.aten._convolution.deprecated(weight, *_NO_CONVOLUTION)
    finally:
        _set_enabled("cpu", False)
        _set_dtype("cpu", before)
    return caught


_NO_CONVOLUTION = (None, None, (), (), (), False, (), 0, False, False, False)


def _catch_cast(*args: Any) -> Any:
    groups = args[8]
    return torch.ops.aten._convolution.default(*args, True) if groups else args[0]
