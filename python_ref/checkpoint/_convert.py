"""Brings in what `torch.save` wrote, without running any code from it."""

import pickle
import re
import zipfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch

from python_ref.checkpoint import _file, _layout
from python_ref.checkpoint._file import CheckpointError

# Parts are told by what is in them. Names only decide among several that look like a model.
_MODEL_NAMES = re.compile(r"(model|net|network|module|weights|params)?_?(state)?_?(dict)?", re.I)
_STEP_NAMES = ("step", "global_step", "iteration", "iter", "iter_num", "steps")


def convert(source: Path, target: Path) -> tuple[list[str], list[str]]:
    """Returns what was taken and what was left out, in words."""
    content = _load(source)
    if _is_state_dict(content) and not any(map(_is_state_dict, content.values())):
        content = {"the file": content}
    tensors: dict[str, torch.Tensor] = {}
    taken: dict[object, str] = {}

    models = [key for key, value in content.items() if _is_state_dict(value)]
    models = [key for key in models if _MODEL_NAMES.fullmatch(str(key))][:1] or models
    if not models:
        raise CheckpointError(
            f"{source} holds no state dict of a model, only: {', '.join(map(str, content))[:200]}. "
            "Save model.state_dict() under the key 'model'."
        )
    left_out = []
    for key in models:
        # Several, as for a GAN, become submodules under their keys.
        prefix = "model." if len(models) == 1 else f"model.{key}."
        tensors |= {prefix + name: t for name, t in content[key].items() if torch.is_tensor(t)}
        left_out += [f"{key}.{name}" for name, t in content[key].items() if not torch.is_tensor(t)]
        taken[key] = prefix
    try:
        optimizers = 0
        for key, value in content.items():
            parts = value if isinstance(value, list | tuple) else [value]
            if parts and all(_has(part, "state", "param_groups") for part in parts):
                for part in parts:
                    tensors.update(_layout.of_optimizer(optimizers, part))
                    taken[key] = f"{taken.get(key, '')} optimizer.{optimizers}.".strip()
                    optimizers += 1
            elif _has(value, *_layout.SCALER_KEYS) and "scaler.scale" not in tensors:
                tensors.update(_layout.of_scaler(value))
                taken[key] = "scaler."
            elif key in _STEP_NAMES and type(value) is int and "progress.step" not in tensors:
                tensors["progress.step"] = _layout.number(value, int)
                taken[key] = "progress.step"
        _file.write(target, tensors, _layout.metadata({}))
    except (AttributeError, KeyError, TypeError, ValueError, RuntimeError) as error:
        raise CheckpointError(
            f"{source} has a part that cannot be stored ({error!r:.200}). Save it without."
        ) from None
    left_out += [str(key) for key in content if key not in taken]
    return [f"{key} as {prefix.rstrip('.')}" for key, prefix in taken.items()], left_out


def _load(source: Path) -> Mapping[Any, Any]:
    try:
        with source.open("rb") as stream:
            start = stream.read(9)
    except OSError as error:
        raise CheckpointError(
            f"{source} cannot be read ({error.strerror}). Check the path."
        ) from None
    if not start:
        raise CheckpointError(f"{source} is empty. Copy it again.")
    if not start.startswith((b"PK\x03\x04", b"\x80")) or start[8:] == b"{":
        kind = "is a safetensors file already" if start[8:] == b"{" else "is not a torch.save file"
        raise CheckpointError(f"{source} {kind}. Check the path.")
    try:
        content = torch.load(source, "cpu", weights_only=True, mmap=zipfile.is_zipfile(source))
    except Exception as error:  # a damaged file can raise anything
        wanted = re.search(r"GLOBAL (\S+)", str(error))
        if isinstance(error, pickle.UnpicklingError) and wanted:
            raise CheckpointError(
                f"{source} needs code to be run ({wanted[1]}), which is never done. "
                "Where you trust it, load it and save only state dicts and plain numbers."
            ) from None
        if "TorchScript" in str(error):
            raise CheckpointError(
                f"{source} is TorchScript. Save its state_dict() instead."
            ) from None
        raise CheckpointError(f"{source} is truncated or damaged. Copy it again.") from None
    if not isinstance(content, Mapping):
        raise CheckpointError(
            f"{source} holds a {type(content).__name__}. Save model.state_dict() instead."
        )
    return content


def _has(value: object, *keys: str) -> bool:
    return isinstance(value, Mapping) and all(key in value for key in keys)


def _is_state_dict(value: object) -> bool:
    return (
        isinstance(value, Mapping)
        and all(isinstance(key, str) for key in value)
        and any(map(torch.is_tensor, value.values()))
        and not _has(value, *_layout.SCALER_KEYS)
    )
