"""This sees what changes in the Python objects that a model can reach, and changes it back."""

import functools
import gc
import operator
import random
import sys
import types
import zlib
from collections import OrderedDict, deque
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

import numpy
import torch
from torch.nn.modules import module as of_modules

from parity_tests.export.capture.numbers import plain
from python_ref._digest import digest

_ATOMS = (type(None), bool, int, float, complex, str, bytes, torch.dtype, torch.device)
_LIBRARIES = {*sys.stdlib_module_names, "torch", "numpy", "parity_tests", "python_ref"}
_WITH_NO_STATE = ("logging", "threading", "_thread", "typing", "enum", "weakref", "pathlib")
_WRAPPERS = {
    types.MethodType: ("__self__", "__func__"),
    functools.partial: ("func", "args", "keywords"),
    staticmethod: ("__func__",),
    classmethod: ("__func__",),
    property: ("fget",),
}
_MISSING = object()
_DEEPEST = 6

Parts = dict[Any, Any]


def is_library(module: object) -> bool:
    """Takes a module's name. The state of these is no model's."""
    return str(module).partition(".")[0] in _LIBRARIES


class State:
    def __init__(self, model: torch.nn.Module) -> None:
        self._watched: dict[int, tuple[str, Any, Parts]] = {}
        self._globals: dict[tuple[int, str], tuple[str, Parts, Any]] = {}
        # Each module is marked first, so that what it holds is named after it.
        for name, module in reversed(list(model.named_modules())):
            self._watched[id(module)] = (f"model.{name}".rstrip("."), module, {})
        for name, module, _ in list(self._watched.values()):
            del self._watched[id(module)]
            self.watch(name, module)
        self.watch("a global hook", of_modules._global_forward_pre_hooks)
        self.watch("a global hook", of_modules._global_forward_hooks)

    def watch(self, name: str, root: object) -> None:
        waiting = deque([(name, root)])
        while waiting:
            name, thing = waiting.popleft()
            if type(thing) not in _ATOMS and id(thing) not in self._watched:
                self._watched[id(thing)] = (name, thing, parts := _parts(thing))
                waiting += ((_name(name, thing, key), part) for key, part in parts.items())

    def watch_globals(self, namespace: Parts, names: tuple[str, ...]) -> None:
        """Takes the names that some code uses, before that code first runs."""
        for name in names:
            if (key := (id(namespace), name)) not in self._globals:
                title, value = f"{namespace.get('__name__')}.{name}", namespace.get(name, _MISSING)
                self._globals[key] = (title, namespace, value)
                self.watch(title, value)
        modules = (it for it in map(namespace.get, names) if isinstance(it, types.ModuleType))
        for inner in map(vars, modules):
            is_new = any((id(inner), name) not in self._globals for name in names)
            if is_new and not is_library(inner.get("__name__")):
                self.watch_globals(inner, names)

    def changes(self) -> dict[str, Any]:
        """Returns a description of each new value, by its name."""
        return {name: _described(new) for name, _, _, _, new in self._changed()}

    def with_other_values(self) -> list[str]:
        """Returns the names of what has changed, but for such as a new, empty cache."""
        return [
            name
            for name, _, _, old, new in self._changed()
            if isinstance(old, torch.Tensor) or _described(old) != _described(new)
        ]

    def restore(self) -> list[str]:
        """Returns the names of what had changed. An iterator, for one, cannot be put back."""
        changed = list(self._changed())
        for _, thing, key, old, _ in changed:
            if isinstance(thing, list | set | deque):
                thing.clear()
                items = self._watched[id(thing)][2].values()
                thing.update(items) if isinstance(thing, set) else thing.extend(items)
            elif isinstance(thing, dict):
                thing.pop(key) if old is _MISSING else thing.update({key: old})
            else:
                with suppress(AttributeError, TypeError):
                    _put_attribute(thing, key, old)
        return [name for name, *_ in changed]

    def _changed(self) -> Iterator[tuple[str, Any, Any, Any, Any]]:
        for name, thing, before in self._watched.values():
            now = thing if type(thing) in (dict, OrderedDict) else _parts(thing)
            if (now or before) and (
                [*now] != [*before] or not all(map(operator.is_, now.values(), before.values()))
            ):
                for key in before | now:
                    if not _same(old := before.get(key, _MISSING), new := now.get(key, _MISSING)):
                        yield _name(name, thing, key), thing, key, old, new
        for (_, key), (name, namespace, old) in self._globals.items():
            new = namespace.get(key, _MISSING)
            if not _same(old, new) and not isinstance(new, types.ModuleType):  # a late import
                yield name, namespace, key, old, new


def _same(old: object, new: object) -> bool:
    return old is new or (type(old) is type(new) and type(old) in _ATOMS and repr(old) == repr(new))


def _name(owner: str, thing: object, key: object) -> str:
    if (
        key is None
        or key in ("__class__", "_modules", "cell_contents")
        or owner.endswith("._modules")
    ):
        return owner
    return f"{owner}[{key!r}]" if isinstance(thing, dict | list | tuple) else f"{owner}.{key}"


def _put_attribute(thing: Any, key: Any, old: object) -> None:
    if isinstance(getattr(thing, "__dict__", None), dict) and not hasattr(type(thing), "__slots__"):
        vars(thing).pop(key) if old is _MISSING else vars(thing).update({key: old})
    elif old is _MISSING:
        delattr(thing, key)
    else:
        setattr(thing, key, old)


def _parts(thing: Any) -> Parts:
    """Returns what it holds. What can only be summed up is under the key None."""
    kind: Any = type(thing)
    if issubclass(kind, dict):
        return dict(thing.items() if kind is OrderedDict else dict.items(thing))
    if issubclass(kind, list | tuple | deque):
        return dict(enumerate(thing))
    if issubclass(kind, set):
        return {id(item): item for item in thing}
    if issubclass(kind, torch.Tensor | torch.SymInt | torch.SymFloat | types.ModuleType):
        return {}
    if issubclass(kind, type):
        return {} if is_library(thing.__module__) else {**vars(thing), "bases": thing.__bases__}
    if (summary := _summary(thing)) is not None:
        return {None: summary}
    if kind is types.FunctionType:
        cells = zip(thing.__code__.co_freevars, thing.__closure__ or (), strict=True)
        return {**dict(cells), **vars(thing), "__defaults__": thing.__defaults__}
    if kind is types.CellType:
        return dict(zip(["cell_contents"], gc.get_referents(thing), strict=False))
    if kind in _WRAPPERS:
        return {name: getattr(thing, name) for name in _WRAPPERS[kind]}
    if str(kind.__module__).partition(".")[0] in _WITH_NO_STATE:
        return {}
    attributes = object.__getattribute__(thing, "__dict__") if kind.__dictoffset__ else {}
    return {
        **{name: getattr(thing, name, None) for name in _slots(kind)},
        **attributes,
        "__class__": kind,
    }


@functools.cache
def _slots(kind: type) -> list[str]:
    members = (
        it for base in kind.__mro__ if "__slots__" in vars(base) for it in vars(base).items()
    )
    return [name for name, member in members if type(member) is types.MemberDescriptorType]


def _summary(thing: Any) -> object:
    kind = type(thing)
    if issubclass(kind, numpy.ndarray | bytearray):
        return zlib.crc32(numpy.asarray(thing).tobytes())
    if issubclass(kind, numpy.generic):
        return repr(thing)
    if issubclass(kind, numpy.random.Generator):
        return repr(thing.bit_generator.state)
    if issubclass(kind, numpy.random.RandomState):
        _, key, *position = thing.get_state()
        return f"{zlib.crc32(key)} {position}"
    if kind is random.Random:
        return hash(thing.getstate()[1])
    if issubclass(kind, Iterator) and not kind.__dictoffset__:
        held = [it for it in gc.get_referents(thing) if type(it) in _ATOMS]
        return f"{thing!r} {operator.length_hint(thing)} {held}"
    return None


def _described(thing: Any, depth: int = 0) -> Any:
    if isinstance(thing, torch.Tensor):
        return None if thing.is_nested else digest(thing)
    if type(value := thing if isinstance(thing, list | tuple) else plain(thing)) in _ATOMS:
        return repr(value)
    if depth == _DEEPEST or callable(thing):
        return type(thing).__name__
    return [type(thing).__name__, *(_described(it, depth + 1) for it in _parts(thing).values())]
