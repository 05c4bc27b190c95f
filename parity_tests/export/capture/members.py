"""These take the place of what Python can do to a tensor without calling an operator."""

import builtins
import math
import operator
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves
from torch.utils.checkpoint import CheckpointFunction

from parity_tests.export.capture import indexing
from parity_tests.export.capture.aside import aside
from parity_tests.export.capture.numbers import number_in
from parity_tests.export.capture.origins import NONE
from parity_tests.export.capture.tape import Tape
from python_ref._operators import is_watched

_UNSEEN = "Compute with torch's operators."
_NO_GRADIENTS = "Do that in your training loop."
_NOT_FOLLOWED = {
    **dict.fromkeys(
        ("numpy", "__array__", "__dlpack__", "untyped_storage", "storage_offset", "apply_", "map_"),
        ("reaches a tensor's memory through {}, where the graph cannot follow", _UNSEEN),
    ),
    **dict.fromkeys(
        ("register_hook", "register_post_accumulate_grad_hook"),
        ("puts a gradient hook on a tensor, which Java cannot run", "Take the hook out."),
    ),
    "backward": ("runs a backward pass", _NO_GRADIENTS),
    "grad": ("uses a tensor's grad", _NO_GRADIENTS),
}
_len = len


@contextmanager
def followed(tape: Tape) -> Iterator[None]:
    """While the tape is not watching, each of them does what it always does."""
    with ExitStack() as undo:

        def replace(owner: Any, name: str, function: Callable[..., Any]) -> None:
            original = getattr(owner, name)
            if name in vars(owner):
                undo.callback(setattr, owner, name, vars(owner)[name])
            else:
                undo.callback(delattr, owner, name)
            if callable(original):
                setattr(owner, name, _if_watched(tape, function, original))
            else:
                getter = _if_watched(tape, function, original.__get__)
                setter = _if_watched(tape, _SETTERS.get(name, function), original.__set__)
                setattr(owner, name, property(getter, setter))

        for name, function in _OF_TENSORS.items():
            replace(Tensor, name, function)
        for name, (deed, fix) in _NOT_FOLLOWED.items():
            replace(Tensor, name, _refusing(deed.format(name), fix))
        for name in ("grad", "backward"):
            replace(torch.autograd, name, _refusing("runs a backward pass", _NO_GRADIENTS))
        replace(torch, "numel", lambda tape, input: input.numel())
        replace(torch, "tensor", _making(torch.tensor))
        replace(torch._C, "_infer_size", _broadcast)
        if hasattr(torch.nn.functional, "_infer_size"):  # as in torch 2.10
            replace(torch.nn.functional, "_infer_size", _broadcast)
        replace(torch.autocast, "__enter__", _then(torch.autocast.__enter__, Tape.enter))
        replace(torch.autocast, "__exit__", _then(torch.autocast.__exit__, Tape.exit))
        # Java keeps the activations, which gives the same bits as computing them again.
        replace(CheckpointFunction, "apply", lambda tape, function, _, *args: function(*args))
        replace(torch._C.ScriptFunction, "__call__", _unscripted)
        replace(torch._C.ScriptMethod, "__call__", _unscripted)
        undo.callback(setattr, builtins, "len", _len)
        builtins.len = _length
        yield


def _if_watched(tape: Tape, ours: Callable[..., Any], theirs: Any) -> Callable[..., Any]:
    def either(*args: Any, **kwargs: Any) -> Any:
        return ours(tape, *args, **kwargs) if is_watched() else theirs(*args, **kwargs)

    return either


def _refusing(deed: str, fix: str) -> Callable[..., Any]:
    return lambda tape, *args, **kwargs: tape.refuse(deed, fix)


def _then(original: Any, note: Callable[[Tape], None]) -> Callable[..., Any]:
    def both(tape: Tape, *args: Any) -> Any:
        result = original(*args)
        note(tape)
        return result

    return both


def _length(sized: Any) -> Any:
    return sized.shape[0] if isinstance(sized, Tensor) and sized.dim() else _len(sized)


def _making(original: Any) -> Callable[..., Tensor]:
    def tensor(tape: Tape, data: Any, *, dtype: Any = None, **options: Any) -> Any:
        if number := number_in(data):
            dtype = dtype or (torch.int64 if number.is_int() else None)
            return torch.scalar_tensor(data, dtype=dtype, **options)
        return original(data, dtype=dtype, **options)

    return tensor


def _broadcast(tape: Tape, *sizes: torch.Size) -> Any:
    """torch's own takes only plain integers."""
    return torch.broadcast_tensors(*(torch.zeros(()).expand(size) for size in sizes))[0].shape


def _unscripted(tape: Tape, script: Any, /, *args: Any, **kwargs: Any) -> Any:
    """TorchScript reads sizes unseen, so its source runs here. That is safe for indices and scales.

    After its first calls, it fuses and differentiates all else by rules of its own.
    """
    source = getattr(script, "_torchdynamo_inline", None)
    if source is None or _has_values(result := source(*args, **kwargs)):
        tape.refuse(
            "runs TorchScript, which has other bits than eager torch",
            "Leave out torch.jit, or set PYTORCH_JIT=0 for all your runs.",
        )
    return result


@aside
def _has_values(result: Any) -> bool:
    tensors = (it for it in tree_leaves(result) if isinstance(it, Tensor))
    return any(it.requires_grad or (it.is_floating_point() and it.dim()) for it in tensors)


@aside
def _rank(tape: Tape, tensor: Tensor) -> int:
    return operator.index(tape.fact("rank", tensor)) if tape.ranks_may_vary else tensor.dim()


def _by_dimension(op: str, whole: Callable[..., Any]) -> Callable[..., Any]:
    @aside
    def read(tape: Tape, tensor: Tensor, dim: Any = None) -> Any:
        if dim is not None:
            return tape.fact(op, tensor, operator.index(dim))
        return whole([tape.fact(op, tensor, dim) for dim in range(_rank(tape, tensor))])

    return read


def _fact(op: str) -> Callable[..., Any]:
    return aside(lambda tape, tensor: tape.fact(op, tensor))


@aside
def _is_contiguous(tape: Tape, tensor: Tensor, memory_format: Any = torch.contiguous_format) -> Any:
    return tape.fact("is_contiguous", tensor, memory_format)


def _contiguous(tape: Tape, tensor: Tensor, memory_format: Any = torch.contiguous_format) -> Any:
    return torch.ops.aten.contiguous(tensor, memory_format=memory_format)


def _list(tape: Tape, tensor: Tensor) -> Any:
    return [row.tolist() for row in tensor.unbind()] if tensor.dim() else tensor.item()


@aside
def _data(tape: Tape, tensor: Tensor) -> Tensor:
    return tape.bind(tensor.data, tape.value("data", [tensor]), NONE)


@aside
def _set_data(tape: Tape, tensor: Tensor, value: Tensor) -> None:
    tape.change("set_data", tensor, value)
    tensor.data = value


@aside
def _set_requires_grad(tape: Tape, tensor: Tensor, requires_grad: bool = True) -> Tensor:
    if tensor.is_leaf:
        tape.change("set_requires_grad", tensor, requires_grad)
    return tensor.requires_grad_(requires_grad)


_SETTERS: dict[str, Any] = {"data": _set_data, "requires_grad": _set_requires_grad}
_OF_TENSORS: dict[str, Callable[..., Any]] = {
    **dict.fromkeys(("shape", "size"), _by_dimension("size", torch.Size)),
    **dict.fromkeys(("dim", "ndim", "ndimension"), _rank),
    **dict.fromkeys(("numel", "nelement"), _fact("numel")),
    "nbytes": lambda tape, tensor: tensor.numel() * tensor.itemsize,
    "stride": _by_dimension("stride", tuple),
    "data_ptr": _fact("address"),
    "requires_grad": _fact("requires_grad"),
    "requires_grad_": _set_requires_grad,
    "is_contiguous": _is_contiguous,
    "contiguous": _contiguous,
    "item": aside(Tape.item),
    "__int__": lambda tape, tensor: operator.index(math.trunc(tensor.item())),
    "tolist": _list,
    "data": _data,
    "__getitem__": indexing.get,
    "__setitem__": indexing.put,
    "__repr__": aside(lambda tape, tensor, **options: f"<{tensor!r}>"),
}
