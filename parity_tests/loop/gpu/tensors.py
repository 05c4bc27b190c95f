"""This is how a tensor tells its device, and how it moves to another."""

import sys
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn.parameter import is_lazy

from parity_tests.loop.gpu import places
from parity_tests.loop.gpu.places import HOST
from parity_tests.loop.patching import replace, returning, wrap

_Base: Any = torch._C.TensorBase
_PINNED = torch.device("cpu")  # it equals HOST, and only its identity tells them apart


def install() -> None:
    replace(
        Tensor,
        device=property(_telling(_Base.device.__get__, lambda place: place)),
        is_cuda=property(_telling(_Base.is_cuda.__get__, lambda place: place.type == "cuda")),
        is_cpu=property(_telling(_Base.is_cpu.__get__, lambda place: place.type == "cpu")),
        get_device=_telling(_Base.get_device, lambda at: -1 if at.index is None else at.index),
        cuda=_cuda,
        pin_memory=_pin_memory,
        is_pinned=lambda tensor, device=None: places.noted(tensor) is _PINNED,
        record_stream=returning(None),
    )
    wrap(Tensor, "to", _to)
    wrap(Tensor, "cpu", _cpu)
    wrap(Tensor, "type", _type)
    wrap(Tensor, "type_as", _type_as)
    lazy = torch.nn.parameter.UninitializedTensorMixin  # type: ignore[attr-defined]
    replace(lazy, _allowed_methods=_KnownByName(lazy._allowed_methods))
    wrap(torch.UntypedStorage, "to", _storage_to)
    replace(torch.UntypedStorage, cuda=_storage_cuda)
    torch.serialization.register_package(0, returning(None), _restore)
    wrap(torch.serialization, "_get_restore_location", _restorer)


class _KnownByName(list[Any]):
    """A lazy module's weights allow only the listed methods, and must know them when wrapped."""

    def __contains__(self, method: Any) -> bool:
        return any(method.__name__ == known.__name__ for known in self)


def _telling(truth: Callable[..., Any], answer: Callable[[torch.device], Any]) -> Any:
    def tell(tensor: Tensor) -> Any:
        if places.is_told_the_truth(sys._getframe().f_back):
            return truth(tensor)
        return answer(places.place_of(tensor))

    return tell


def _to(original: Callable[..., Tensor], tensor: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    target = args[0] if args else kwargs.get("device", kwargs.get("tensor"))
    is_tensor = isinstance(target, Tensor)
    if not is_tensor and not places.is_device(target):
        return original(tensor, *args, **kwargs)
    place = places.place_of(target) if isinstance(target, Tensor) else places.resolve(target)
    # When torch names the CPU, it means the device of some other tensor.
    is_no_move = (is_tensor or place == HOST) and places.is_told_the_truth(sys._getframe())
    if is_no_move or place.type not in ("cpu", "cuda"):
        return original(tensor, *args, **kwargs)
    if "device" in kwargs:
        kwargs["device"] = HOST
    elif not is_tensor:
        args = (HOST, *args[1:])
    return _arriving(tensor, original(tensor, *args, **kwargs), place)


def _arriving(source: Tensor, result: Tensor, place: torch.device) -> Tensor:
    """Returns the result of a conversion at its place. It is a copy if the source is elsewhere."""
    if result is source and not is_lazy(source):
        known = places.noted(source)
        if known is None and place.type == "cuda":
            # It may be on either side. A needless copy is harmless, unless it cuts off a gradient.
            stays = source.requires_grad and places.place_of(source) == place
        else:
            stays = (known or places.place_of(source)) == place
        if stays:
            return source
        result = source.clone()
    return places.put(result, place)


def _cuda(tensor: Tensor, device: Any = None, non_blocking: bool = False, **how: Any) -> Tensor:
    place = places.resolve("cuda" if device is None else device)
    if place.type != "cuda":
        raise RuntimeError(f"cuda() takes a CUDA device, not {place}. Use to().")
    return _arriving(tensor, _Base.cpu(tensor, **how), place)


def _cpu(original: Callable[..., Tensor], tensor: Tensor, **how: Any) -> Tensor:
    result = original(tensor, **how)
    return result if places.is_told_the_truth(sys._getframe()) else _arriving(tensor, result, HOST)


def _pin_memory(tensor: Tensor, device: Any = None) -> Tensor:
    return tensor if tensor.is_pinned() else places.put(tensor.clone(), _PINNED)


def _type(
    original: Callable[..., Any], tensor: Tensor, dtype: Any = None, *a: Any, **k: Any
) -> Any:
    if dtype is None:
        name = original(tensor)
        is_cuda = not places.is_told_the_truth(sys._getframe()) and tensor.is_cuda
        return name.replace("torch.", "torch.cuda.") if is_cuda else name
    if isinstance(dtype, type) and dtype is not Tensor:
        dtype = f"{dtype.__module__}.{dtype.__name__}"
    if not isinstance(dtype, str) or places.is_told_the_truth(sys._getframe()):
        return original(tensor, dtype, *a, **k)
    place = HOST
    if dtype.startswith("torch.cuda."):
        place = tensor.device if tensor.is_cuda else places.resolve("cuda")
    return _arriving(tensor, original(tensor, dtype.replace(".cuda.", "."), *a, **k), place)


def _type_as(original: Callable[..., Tensor], tensor: Tensor, other: Tensor) -> Tensor:
    result, place = original(tensor, other), places.place_of(other)
    is_move = places.noted(tensor) == HOST and place.type == "cuda"
    return _arriving(tensor, result, place) if is_move else result


def _storage_to(original: Callable[..., Any], storage: Any, *, device: Any, **how: Any) -> Any:
    if places.resolve(device).type == "cuda":
        return _storage_cuda(storage, device)
    return original(storage, device=device, **how)


def _storage_cuda(storage: Any, device: Any = None, non_blocking: bool = False) -> Any:
    return places.put(storage.clone(), places.resolve("cuda" if device is None else device))


def _restore(storage: Any, location: str) -> Any:
    return places.put(storage, places.resolve(location)) if location.startswith("cuda") else None


def _restorer(original: Callable[..., Any], map_location: Any) -> Any:
    """A file of ours says "cpu" of every tensor, so only `map_location` means the host."""
    if isinstance(map_location, str | torch.device) and places.resolve(map_location) == HOST:
        return lambda storage, location: places.put(storage, HOST)
    return original(map_location)
