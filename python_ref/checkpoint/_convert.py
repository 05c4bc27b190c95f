"""Makes a checkpoint of a `torch.save` file, or of the folder of Hugging Face's Trainer."""

import json
import re
from collections.abc import Iterator, Mapping
from contextlib import ExitStack
from itertools import takewhile
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch.utils._pytree import tree_leaves

from python_ref.checkpoint import _file, _layout, _pickles
from python_ref.checkpoint._file import CheckpointError

# Parts are told by what is in them. Names only decide among several that look like a model.
_MODEL_NAMES = re.compile(
    r"(models?|nets?|network|module|weights|params)?_?(state)?_?(dicts?)?", re.I
)
_STEP_NAMES = ("step", "global_step", "iteration", "iter", "iter_num", "steps")
_MOST_DEPTH = 16


class _Part(NamedTuple):
    path: tuple[str, ...]
    kind: str | None
    value: Any

    def __str__(self) -> str:
        return ".".join(self.path) or "the whole file"


def convert(source: Path, target: Path) -> tuple[list[str], list[str]]:
    """Returns what was taken and what was left out, in words."""
    with ExitStack() as stack:
        found, inert = _of_a_trainer(source, stack) if source.is_dir() else _pickles.load(source)
        parts = list(_parts_of(found, ()))
        if not (models := _models_among(parts)):
            raise CheckpointError(f"{source} {_without_a_model(found, inert)}")
        content, taken, left_out = _layout.Content(), list[str](), list[str]()
        try:
            for part in parts:
                if part.path in models:
                    left_out += _add_model(content, part, models[part.path])
                    taken.append(f"{part} as {models[part.path].rstrip('.')}")
                elif place := _add(content, part):
                    taken.append(f"{part} as {place}")
                else:
                    left_out.append(str(part))
            content.write(target, _layout.metadata({}))
        except (AttributeError, KeyError, TypeError, ValueError, RuntimeError) as error:
            raise CheckpointError(
                f"{source} has a part that cannot be stored ({error!r:.200}). Save it without."
            ) from None
    return taken, left_out


def _add_model(content: _layout.Content, part: _Part, prefix: str) -> list[str]:
    """Returns what it has left out."""
    kept = {
        name: value
        for name, value in part.value.items()
        if torch.is_tensor(value) or (name.endswith("_extra_state") and _is_plain(value))
    }
    content.add_weights(kept, prefix)
    return [".".join((*part.path, name)) for name in part.value if name not in kept]


def _add(content: _layout.Content, part: _Part) -> str | None:
    match part.kind:
        case "optimizer":
            content.add_optimizer(part.value)
            return f"optimizer.{content.optimizers - 1}"
        case "scheduler" if _is_plain(part.value):
            content.add_scheduler(part.value)
            return "a scheduler"
        case "scaler" if "scaler.scale" not in content.tensors:
            content.add_scaler(part.value)
            return "scaler"
        case "progress.step" | "random.cpu" if part.kind not in content.tensors:
            is_step = part.kind == "progress.step"
            content.tensors[part.kind] = _layout.number(part.value, int) if is_step else part.value
            return part.kind
    return None


def _parts_of(value: Any, path: tuple[str, ...]) -> Iterator[_Part]:
    """At any depth. What has no part in it stays whole."""
    kind, inner = _kind_of(value, path), list[_Part]()
    if (
        kind in (None, "model")
        and isinstance(value, Mapping | list | tuple)
        and len(path) < _MOST_DEPTH
    ):
        for key, item in value.items() if isinstance(value, Mapping) else enumerate(value):
            inner += () if str(key).endswith("_extra_state") else _parts_of(item, (*path, str(key)))
    has_parts = any(part.kind not in (None, *["progress.step"] * bool(kind)) for part in inner)
    yield from inner if has_parts else [_Part(path, kind, value)]


def _kind_of(value: Any, path: tuple[str, ...]) -> str | None:
    if not isinstance(value, Mapping):
        if path[-2:] == ("rng_state", "cpu") and torch.is_tensor(value):
            return "random.cpu"
        return "progress.step" if type(value) is int and path and path[-1] in _STEP_NAMES else None
    for kind, keys in {
        "optimizer": ("state", "param_groups"),
        "scaler": _layout.SCALER_KEYS,
        "scheduler": ("_last_lr",),
    }.items():
        if all(key in value for key in keys):
            return kind
    is_named = all(isinstance(key, str) for key in value)
    return "model" if is_named and any(map(torch.is_tensor, value.values())) else None


def _models_among(parts: list[_Part]) -> dict[tuple[str, ...], str]:
    """The prefix of each. Several, as for a GAN, become submodules under their keys."""
    models = [part for part in parts if part.kind == "model"]
    # A dict of losses has tensors too.
    large = [m for m in models if any(torch.is_tensor(t) and t.dim() for t in m.value.values())]
    paths = [model.path for model in large or models]
    heads = (
        path[:end] for end in range(1, _MOST_DEPTH + 1) for path in paths if path[end - 1 : end]
    )
    chosen = next((head for head in heads if _MODEL_NAMES.fullmatch(head[-1])), ())
    paths = [path for path in paths if path[: len(chosen)] == chosen]
    if chosen and len(paths) > 1:  # such as state_dict.model beside state_dict.ema
        paths = [path for path in paths if _MODEL_NAMES.fullmatch(path[len(chosen)])][:1] or paths
    shared = len(list(takewhile(lambda keys: len(set(keys)) == 1, zip(*paths, strict=False))))
    own = {path: [key for key in path[shared:] if key != "state_dict"] for path in paths}
    return {path: ".".join(("model", *keys, "")) for path, keys in own.items()}


def _is_plain(value: object) -> bool:
    return not any(
        leaf is _pickles.Inert or isinstance(leaf, _pickles.Inert) for leaf in tree_leaves(value)
    )


def _without_a_model(found: Any, inert: list[str]) -> str:
    if inert:
        return _pickles.needs_code(inert)
    if not isinstance(found, Mapping):
        return f"holds a {type(found).__name__}. Save model.state_dict() instead."
    return (
        f"holds no state dict of a model, only: {', '.join(map(str, found))[:200]}. "
        "Save model.state_dict() under the key 'model'."
    )


def _of_a_trainer(folder: Path, stack: ExitStack) -> tuple[dict[str, Any], list[str]]:
    found: dict[str, Any] = {}
    for file in sorted(folder.iterdir()):
        if file.name in ("model.safetensors", "model.safetensors.index.json"):
            stored = stack.enter_context(_file.opened(file))
            found["model"] = {key: stored[key] for key in stored.keys}
        elif file.name == "pytorch_model.bin":
            found["model"] = found.get("model") or _pickles.load(file)[0]
        elif file.name in ("optimizer.pt", "scheduler.pt", "scaler.pt", "rng_state.pth"):
            found[file.stem] = _pickles.load(file)[0]
        elif file.name == "trainer_state.json":
            try:
                found["global_step"] = json.loads(file.read_bytes())["global_step"]
            except (ValueError, LookupError, TypeError):
                raise CheckpointError(f"{file} has no global_step. Copy it again.") from None
        elif file.suffix != ".safetensors":
            found[file.name] = None
    return found, []
