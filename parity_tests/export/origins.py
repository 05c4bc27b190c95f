"""This finds out how the tensors of a Hugging Face checkpoint are cut from a model's own.

transformers renames, fuses and transposes tensors as it loads them, and undoes that as it saves.
"""

import zlib
from collections import defaultdict
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode

# It is a name in the state dict, a view of an origin in row-major order, or a join of several.
Origin = str | dict[str, Any]


class Origins(TorchDispatchMode):
    """While it is entered, it follows the tensors of a state dict through copies and joins."""

    def __init__(self, state: Mapping[str, Tensor]) -> None:
        super().__init__()
        self._state = state
        self._known: dict[int, list[tuple[Tensor, Origin]]] = defaultdict(list)
        for name, tensor in state.items():
            self._known[_memory(tensor)].append((tensor, name))

    def of(self, tensor: Tensor) -> Origin | None:
        """Returns None if its values are not just the model's in another arrangement."""
        origin = self._traced(tensor)
        if origin is None:
            return None
        rebuilt = self._rebuilt(origin)  # a copy may have been changed in place since
        is_same = _place(rebuilt) == _place(tensor) or checksum(rebuilt) == checksum(tensor)
        return origin if is_same else None

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        origin = None
        if func is torch.ops.aten.clone.default:
            origin = self._traced(args[0])
        elif func in (torch.ops.aten.cat.default, torch.ops.aten.stack.default):
            dimension = args[1] if len(args) > 1 else 0
            is_stack = func is torch.ops.aten.stack.default
            parts = [self._traced(t.unsqueeze(dimension) if is_stack else t) for t in args[0]]
            origin = None if None in parts else {"join": parts, "dimension": dimension}
        if origin is not None:
            self._known[_memory(result)].append((result, origin))
        return result

    def _traced(self, tensor: Tensor) -> Origin | None:
        relatives = self._known[_memory(tensor)]
        for known, origin in relatives:
            if _place(known) == _place(tensor):
                return origin
        for known, origin in relatives:
            offset = int(tensor.storage_offset() - known.storage_offset())
            reach = sum(
                (n - 1) * step for n, step in zip(tensor.shape, tensor.stride(), strict=True)
            )
            is_within = 0 <= offset < known.numel() - reach
            if is_within and known.is_contiguous() and known.dtype == tensor.dtype:
                shape, strides = list(tensor.shape), list(tensor.stride())
                return {"view": origin, "shape": shape, "strides": strides, "offset": offset}
        return None

    def _rebuilt(self, origin: Origin) -> Tensor:
        if isinstance(origin, str):
            return self._state[origin].detach()
        if "join" in origin:
            return torch.cat([self._rebuilt(part) for part in origin["join"]], origin["dimension"])
        rest = self._rebuilt(origin["view"]).contiguous().view(-1)[origin["offset"] :]
        return rest.as_strided(origin["shape"], origin["strides"])


def names_in(origin: Origin) -> Iterator[str]:
    if isinstance(origin, str):
        yield origin
    else:
        for part in origin.get("join") or [origin["view"]]:
            yield from names_in(part)


def checksum(tensor: Tensor) -> str:
    """Returns the CRC-32 of its bytes in row-major order, as eight hex digits."""
    flat = tensor.detach().cpu().contiguous().view(-1)
    return f"{zlib.crc32(flat.as_strided(flat.shape, [1]).view(torch.uint8).numpy().data):08x}"


def _memory(tensor: Tensor) -> int:
    return int(tensor.untyped_storage()._cdata)


def _place(tensor: Tensor) -> tuple[object, ...]:
    return _memory(tensor), tensor.storage_offset(), tensor.shape, tensor.stride(), tensor.dtype
