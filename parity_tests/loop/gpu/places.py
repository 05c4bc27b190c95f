"""This says where a tensor would be if there were a GPU. In truth every tensor is on the CPU.

A tensor that is made on a device, or moved to one, has that place noted on its storage. Noting
the result of every operator would slow them all, so a tensor with no note is taken to be on the
GPU that was used last, and on the host while none has been used.
"""

from collections.abc import Iterable
from types import FrameType
from typing import Any, TypeVar

import torch
from torch.utils.data import get_worker_info

from parity_tests.loop.gpu import card, kernels

HOST = torch.device("cpu")
# torch itself is told the truth, since it picks kernels by it. These parts act for the script.
_ACTING_FOR_THE_SCRIPT = (
    "torch.amp",
    "torch.distributed.fsdp",
    "torch.nn.modules.batchnorm",
    "torch.nn.modules.module",
)
_Stored = TypeVar("_Stored", torch.Tensor, torch.UntypedStorage)
_true_device = torch._C.TensorBase.device.__get__
_latest = HOST
_is_used = False
_holds_tensors = False


def was_used() -> bool:
    """Says whether the code has put a tensor, a region or a scaler on the stand-in."""
    return _is_used


def note_use(gpu: torch.device | None = None) -> None:
    """Notes that the stand-in is used, and which GPU computes from now on, if one does."""
    global _is_used, _latest
    _is_used = True
    if gpu is not None:
        _latest = gpu
        kernels.install()


def note_region() -> None:
    note_use(resolve("cuda") if _latest == HOST else _latest)


def is_device(value: object) -> bool:
    return isinstance(value, torch.device | str | int)


def resolve(device: Any) -> torch.device:
    """Returns the device that a string, a number or a device means. A GPU gets its index."""
    if isinstance(device, int):
        return torch.device("cuda", device)
    place = torch.device(device)
    if place.type == "cuda" and place.index is None:
        return torch.device("cuda", card.current_device())
    return HOST if place.type == "cpu" else place


def put(stored: _Stored, place: torch.device) -> _Stored:
    global _holds_tensors
    if place.type == "cuda":
        _holds_tensors = True
        note_use(place)
    if (storage := _storage_of(stored)) is not None:
        storage._stand_in_place = place
    return stored


def noted(tensor: torch.Tensor) -> torch.device | None:
    return getattr(_storage_of(tensor), "_stand_in_place", None)


def place_of(tensor: torch.Tensor) -> torch.device:
    device: torch.device = _true_device(tensor)
    if _latest == HOST or device != HOST:
        return device
    return noted(tensor) or (HOST if get_worker_info() else _latest)


def are_left_on_the_host(values: Iterable[object]) -> bool:
    """Says whether a script that does use the GPU has kept all these tensors off it."""
    places = (place_of(value) for value in values if isinstance(value, torch.Tensor))
    return _holds_tensors and next(places, None) == HOST and all(at == HOST for at in places)


def is_told_the_truth(caller: FrameType | None) -> bool:
    while caller:
        module = caller.f_globals.get("__name__") or ""
        if not module.startswith("parity_tests.loop."):  # our wrappers stand between
            is_torch = module.startswith("torch.") and not module.startswith(_ACTING_FOR_THE_SCRIPT)
            # A mode or a subclass passes on a call that we have already translated.
            return is_torch or caller.f_code.co_name == "__torch_function__"
        caller = caller.f_back
    return False


def _storage_of(stored: object) -> Any:
    if not isinstance(stored, torch.Tensor):
        return stored if isinstance(stored, torch.UntypedStorage) else None
    try:
        with torch._C.DisableTorchFunction():
            return stored.untyped_storage()
    except (RuntimeError, ValueError):  # a sparse, wrapped or uninitialised tensor has none
        return None
