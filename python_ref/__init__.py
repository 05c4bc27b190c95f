"""This is a reference for torch's automatic mixed precision.

`python_ref.state` is the specification. `GradScaler` and `autocast` apply it to real tensors.
They and `Recorder` are imported on first use so that the specification runs without torch.
"""

from importlib import import_module
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from python_ref._autocast import autocast
    from python_ref._grad_scaler import GradScaler, TooManySkipsError
    from python_ref._recorder import Recorder

__all__ = ["GradScaler", "Recorder", "TooManySkipsError", "autocast"]

_HOMES = {
    "TooManySkipsError": "python_ref._grad_scaler",
    "GradScaler": "python_ref._grad_scaler",
    "Recorder": "python_ref._recorder",
    "autocast": "python_ref._autocast",
}


def __getattr__(name: str) -> object:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(_HOMES[name]), name)
