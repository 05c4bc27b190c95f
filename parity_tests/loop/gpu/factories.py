"""This is how tensors and generators are made on the stand-in."""

import sys
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.jit._builtins import _register_builtin
from torch.utils._device import DeviceContext, _device_constructors

from parity_tests.loop.gpu import places
from parity_tests.loop.gpu.places import HOST
from parity_tests.loop.patching import operator, register, replace, wrap

# Factories that we do not wrap, and callers in C++, get their memory from one of these.
_ALLOCATORS = ("empty.memory_format", "empty_strided")
_LIKE = ("empty", "zeros", "ones", "full", "rand", "randn", "randint")
_METHODS = (
    "new", "new_tensor", "new_empty", "new_empty_strided", "new_zeros", "new_ones", "new_full",
)  # fmt: skip
_LEGACY = ("Float", "Double", "Half", "BFloat16", "Byte", "Char", "Short", "Int", "Long", "Bool")
_Generator: Any = torch.Generator


def install() -> None:
    register("CUDA", {name: partial(_make, operator(name)) for name in _ALLOCATORS})
    # torch caches these now, and so a default device still knows them once they are wrapped.
    factories = _device_constructors() | {getattr(torch, f"{kind}_like") for kind in _LIKE}
    identities = {id(factory) for factory in factories}
    for module in (torch, torch.fft, torch.nested):
        for name, factory in [item for item in vars(module).items() if id(item[1]) in identities]:
            wrap(module, name, _wrapper_of(factory))
            _register_builtin(getattr(module, name), f"aten::{factory.__name__}")  # for TorchScript
    wrap(DeviceContext, "__torch_function__", _on_the_default_device)
    for name in _METHODS:
        wrap(Tensor, name, _make)
    wrap(torch, "from_numpy", lambda original, array: places.put(original(array), HOST))
    wrap(torch, "set_default_tensor_type", _set_default_type)
    replace(torch, Generator=Generator)
    for kind in _LEGACY:
        name = f"{kind}Tensor"
        fields = {"__module__": "torch.cuda", "dtype": getattr(torch, name).dtype, "is_cuda": True}
        replace(torch.cuda, **{name: _LegacyType(name, (), fields)})


def _wrapper_of(factory: Any) -> Callable[..., Tensor]:
    return _convert if factory.__name__ in ("as_tensor", "asarray") else _make


def _make(original: Callable[..., Tensor], /, *args: Any, **kwargs: Any) -> Tensor:
    if kwargs.pop("pin_memory", False):
        return _make(original, *args, **kwargs).pin_memory()
    place: torch.device | None = HOST
    if places.is_device(kwargs.get("device")):
        place = places.resolve(kwargs["device"])
        if place.type == "cuda":
            return places.put(original(*args, **kwargs | {"device": HOST}), place)
        if place != HOST or places.is_told_the_truth(sys._getframe()):
            place = None
    elif isinstance(source := kwargs.get("out", args[0] if args else kwargs.get("input")), Tensor):
        place = places.noted(source)
    made = original(*args, **kwargs)
    # The default device may have placed it.
    return made if place is None or places.noted(made) else places.put(made, places.resolve(place))


def _convert(original: Callable[..., Tensor], /, *args: Any, **kwargs: Any) -> Tensor:
    """A tensor that is already on the device is not copied, and an array on the host is."""
    device = kwargs.get("device")
    is_move = places.is_device(device) and places.resolve(device).type in ("cpu", "cuda")
    made = original(*args, **(kwargs | {"device": HOST} if is_move else kwargs))
    if not any(isinstance(arg, Tensor) for arg in (*args, *kwargs.values())):
        made = made if places.noted(made) else places.put(made, HOST)
    return made.to(device) if is_move else made


def _on_the_default_device(
    original: Callable[..., Any],
    context: DeviceContext,
    function: Any,
    types: Any,
    args: Any = (),
    kwargs: Any = None,
) -> Any:
    kwargs = kwargs or {}
    is_default = function in _device_constructors() and kwargs.get("device") is None
    if not is_default or context.device.type != "cuda":
        return original(context, function, types, args, kwargs)
    return _wrapper_of(function)(function, *args, **kwargs | {"device": context.device})


def _set_default_type(original: Callable[..., None], kind: Any) -> None:
    name = kind if isinstance(kind, str) else f"{kind.__module__}.{kind.__name__}"
    original(name.replace(".cuda.", "."))
    torch.set_default_device("cuda" if ".cuda." in name else None)


class _LegacyType(type):
    """This is the type of `torch.cuda.FloatTensor` and its kin."""

    dtype: torch.dtype

    def __call__(cls, *args: Any, device: Any = None) -> Any:
        data = [arg.cpu() if isinstance(arg, Tensor) else arg for arg in args]
        return places.put(getattr(torch, cls.__name__)(*data), HOST).cuda(device)

    def __instancecheck__(cls, instance: object) -> bool:
        return isinstance(instance, Tensor) and instance.is_cuda and instance.dtype == cls.dtype


class _AnyGenerator(type(_Generator)):  # type: ignore[misc]
    def __instancecheck__(cls, instance: object) -> bool:
        return issubclass(type(instance), _Generator if cls is Generator else cls)


class Generator(_Generator, metaclass=_AnyGenerator):  # type: ignore[misc]
    """It is the CPU's generator, and tells the device that it was made for."""

    def __new__(cls, device: Any = "cpu") -> Any:
        if cls is Generator and places.resolve(device).type != "cuda":
            return _Generator(device)
        generator = super().__new__(cls)
        generator._place = places.resolve(device)
        return generator

    @property
    def device(self) -> torch.device:
        return HOST if places.is_told_the_truth(sys._getframe()) else self._place
