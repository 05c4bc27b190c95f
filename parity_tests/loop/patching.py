"""These are the ways in which a run changes torch. Nothing is undone, since the run is a fork."""

import inspect
import sys
import warnings
from collections.abc import Callable
from functools import cache, partial, wraps
from types import ModuleType
from typing import Any

import torch

# Each original is kept here, so that no other object can get its id.
_replaced: dict[int, tuple[object, object]] = {}
_SPARED = ("torch", "sympy", "mpmath", "numpy")  # they are large, and every run would search them
_PARTS_WITH_ALIASES = ("torch.cuda", "torch.accelerator", "torch.distributed", "torch.optim")


def replace(owner: object, **new: object) -> None:
    for name, value in new.items():
        if isinstance(owner, ModuleType) and name in vars(owner) and inspect.isfunction(value):
            # Each name gets a function of its own, since torch's compiler tells them by identity.
            wrap(owner, name, partial(_instead, value))
        else:
            _set(owner, name, value)


def wrap(owner: object, name: str, around: Callable[..., Any]) -> None:
    """A call of `owner.name(...)` becomes `around(original, ...)`."""
    original = getattr(owner, name)

    @wraps(original)
    def patched(*args: Any, **kwargs: Any) -> Any:
        return around(original, *args, **kwargs)

    if isinstance(owner, ModuleType):  # so that pickle finds it
        patched.__module__, patched.__qualname__ = owner.__name__, name
    _set(owner, name, patched)


def _instead(function: Callable[..., Any], original: object, /, *args: Any, **kwargs: Any) -> Any:
    return function(*args, **kwargs)


def _set(owner: object, name: str, value: object) -> None:
    if isinstance(owner, ModuleType) and callable(original := vars(owner).get(name)):
        _replaced[id(original)] = (original, value)
    setattr(owner, name, value)


def returning(value: object) -> Callable[..., Any]:
    return lambda *args, **kwargs: value


def reach_earlier_imports() -> None:
    """Gives the replacements to modules that have already said `from torch.cuda import ...`."""
    for name, module in list(sys.modules.items()):
        package = name.partition(".")[0]
        is_spared = package in _SPARED or package in sys.stdlib_module_names
        if name.startswith(__package__) or (is_spared and not name.startswith(_PARTS_WITH_ALIASES)):
            continue
        if issubclass(type(module), ModuleType):
            names = object.__getattribute__(module, "__dict__")  # a lazy module stays unloaded
            names |= {k: _replaced[id(v)][1] for k, v in names.items() if id(v) in _replaced}


def operator(name: str) -> Any:
    """Returns the overload that libtorch calls `name`, such as "sum.dim_IntList"."""
    packet, _, overload = name.partition(".")
    return getattr(getattr(torch.ops.aten, packet), overload or "default")


def register(key: str, kernels: dict[str, Callable[..., Any]], with_keyset: bool = False) -> None:
    """Puts kernels in the dispatcher, where every thread and every C++ caller meets them."""
    with warnings.catch_warnings(action="ignore"):  # torch warns when a kernel is overridden
        for name, kernel in kernels.items():
            _library().impl(name, kernel, key, with_keyset=with_keyset)


@cache
def _library() -> torch.library.Library:
    return torch.library.Library("aten", "IMPL")
