"""This shows each operator that torch runs to a subclass, with the tensors that it touched."""

from functools import cached_property
from typing import Any
from weakref import WeakSet

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode, _get_current_dispatch_mode
from torch.utils._pytree import tree_leaves, tree_map, tree_map_only

HALVES = (torch.float16, torch.bfloat16)

_COMPUTE_NOTHING = {
    *("empty", "empty_like", "empty_strided", "new_empty", "new_empty_strided"),
    *("resize", "set", "_unsafe_view"),
}
_KEEP_MASKS = {
    *("full", "full_like", "new_full", "fill", "scalar_tensor", "constant_pad_nd"),
    *("masked_fill", "where", "index_fill", "index_put", "scatter", "triu", "tril"),
    *("_to_copy", "clone", "copy", "cat", "stack", "repeat", "index", "index_select", "gather"),
    *("add", "sub", "rsub", "mul", "div", "neg", "baddbmm", "_log_softmax"),
    *("max", "min", "amax", "amin", "maximum", "minimum"),
}
_MASK_VALUES = {9984, 1e4, 49984, 5e4, 65504, 1e5, 1e6, 1e7, 1e8}  # some as 16 bits round them
_LARGE, _HUGE = 1e3, 9e8  # a mask may be divided down to the first; all above the second are masks


def is_readable(value: object) -> bool:
    """Tells whether it is an ordinary tensor that holds floating-point values."""
    return (
        isinstance(value, Tensor)
        and type(value).__torch_dispatch__ is Tensor.__torch_dispatch__
        and value.dtype in (*HALVES, torch.float32, torch.float64)
        and value.layout == torch.strided
        and not (value.is_meta or value.is_nested)
        and value.numel() > 0
    )


def is_wrapped(tensor: Tensor) -> bool:
    """Tells whether vmap hides its values."""
    return torch._C._functorch.is_functorch_wrapped_tensor(tensor)


def magnitude(tensor: Tensor) -> float:
    """Returns the largest absolute value, which is NaN if any is."""
    low, high = torch.aminmax(tensor.detach())
    return max(-low.item(), high.item())


class Call:
    """This is one call of an operator."""

    def __init__(self, operator: Any, args: Any, kwargs: dict[str, Any]) -> None:
        self.name: str = operator.overloadpacket.__name__.removeprefix("_foreach_").rstrip("_")
        self.operator, self._arguments = operator, (args, kwargs)
        self._before = self._arguments

    def run(self) -> Any:
        args, kwargs = self._arguments
        self.result = self.operator(*args, **kwargs)
        self.outputs: list[Tensor] = list(filter(is_readable, _written(self.result, args)))
        return self.result

    @cached_property
    def inputs(self) -> list[Tensor]:
        return list(filter(is_readable, tree_leaves(self._arguments)))

    @cached_property
    def numbers(self) -> list[float]:
        return [leaf for leaf in tree_leaves(self._arguments) if isinstance(leaf, int | float)]

    @cached_property
    def sizes(self) -> list[float]:
        """These are the largest absolute values of its arguments."""
        return [*map(abs, self.numbers), *map(magnitude, self.values)]

    def keep_inputs(self) -> None:
        """An operator that works in place needs this before it runs, to be repeated later."""
        self._before = tree_map_only(Tensor, Tensor.clone, self._arguments)

    @cached_property
    def values(self) -> list[Tensor]:
        """These are its inputs as they were before it ran."""
        return list(filter(is_readable, tree_leaves(self._before)))

    @cached_property
    def in_float32(self) -> list[Tensor]:
        """These are its outputs once more, in float32. There are none if it cannot be repeated."""
        operator = self.operator
        if operator.namespace != "aten" or torch.Tag.nondeterministic_seeded in operator.tags:
            return []
        args, kwargs = tree_map(_widen, self._before)
        try:
            outputs = list(filter(is_readable, _written(operator(*args, **kwargs), args)))
        except RuntimeError:  # it takes only 16 bits
            return []
        return outputs if [t.shape for t in outputs] == [t.shape for t in self.outputs] else []


class Operators(TorchDispatchMode):
    """It passes over views, since what is known of a tensor is kept with its storage."""

    supports_higher_order_operators = True

    def __init__(self) -> None:
        super().__init__()
        self._masks: WeakSet[torch.UntypedStorage] = WeakSet()
        self._is_looking = False

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        """Nothing is compiled in our runs, and the guard against it would import the compiler."""
        return False

    def start(self) -> None:
        self._is_looking = True
        self.__enter__()  # type: ignore[no-untyped-call]

    def stop(self) -> None:
        """It stays, idle, if the loop has put a mode of its own on top or has changed threads."""
        self._is_looking = False
        if _get_current_dispatch_mode() is self:
            self.__exit__(None, None, None)  # type: ignore[no-untyped-call]

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if not (self._is_looking and isinstance(func, torch._ops.OpOverload)):
            return func(*args, **kwargs)
        if torch.is_inference_mode_enabled():  # it hands over `linear` and `to` in one piece
            with self:
                if (result := func.decompose(*args, **kwargs)) is not NotImplemented:
                    return result
        if func.is_view:
            return func(*args, **kwargs)
        call = Call(func, args, kwargs)
        return call.run() if call.name in _COMPUTE_NOTHING else self.look_at(call)

    def look_at(self, call: Call) -> Any:
        """Runs the call, and returns its result."""
        raise NotImplementedError

    def is_masked(self, call: Call, output: Tensor, largest: float) -> bool:
        """Tells whether its largest value is a mask's, such as -1e9. Ask this of every output."""
        if largest < _LARGE or call.name not in _KEEP_MASKS:
            return False
        found = any(tensor.untyped_storage() in self._masks for tensor in call.inputs)
        if not found:
            found = any(size in _MASK_VALUES or size > _HUGE for size in call.sizes)
            if call.name in ("mul", "div"):  # a large factor makes a mask only of zeros and ones
                found &= 1 in call.sizes
        if found:
            self._masks.add(output.untyped_storage())
        return found


def _written(result: object, args: Any) -> list[Any]:
    """Those that change a list of tensors in place return nothing."""
    if isinstance(result, Tensor):
        return [result]
    return tree_leaves(args[:1] if result is None else result)


def _widen(value: object) -> object:
    if isinstance(value, Tensor):
        return value.to(torch.float32 if value.dtype in HALVES else value.dtype, copy=True)
    return torch.float32 if isinstance(value, torch.dtype) and value in HALVES else value
