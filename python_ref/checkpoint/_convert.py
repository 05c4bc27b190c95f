"""This makes a checkpoint of a `torch.save` file, or of the folder of Hugging Face's Trainer."""

import json
import re
from collections.abc import Iterator, Mapping
from contextlib import ExitStack
from itertools import product, takewhile
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch.utils._pytree import tree_leaves

from python_ref.checkpoint import _file, _layout, _pickles, _weights
from python_ref.checkpoint._file import CheckpointError

# Parts are told by what is in them. Names only decide among several that look like a model.
_MODEL_NAMES = re.compile(
    r"(models?|nets?|network|module|weights|params)?_?(state)?_?(dicts?)?", re.I
)
# The surest first. Among a run's settings, such a name is that of a limit.
_STEP_NAMES = ("global_step", "step", "iteration", "iter", "iter_num", "steps")
_SETTINGS_NAMES = re.compile(r"conf|cfg|args|hparams|hyper|options|settings", re.I)
_AVERAGE_NAMES = re.compile(r"(?<![a-z])(ema|swa|avg|average)", re.I)
_COUNTS = (["steps"], ["n_averaged"])
_MOST_DEPTH = 16
# What a part of each kind consists of. Whatever else lies in it is a part of its own.
_KEYS = {"optimizer": ("state", "param_groups"), "scaler": tuple(_layout.SCALER_KEYS)}
_OF_A_RESUME = {
    "progress.step": "the step",
    "progress.position": "the position in the data",
    "random.cpu": "the random state",
}


class _Part(NamedTuple):
    path: tuple[str, ...]
    kind: str | None
    value: Any

    def __str__(self) -> str:
        return ".".join(self.path) or "the whole file"


class Conversion(NamedTuple):
    taken: list[str]
    left_out: list[str]
    lacking: list[str]  # what a resume would restore, and the input does not have


def convert(source: Path, target: Path, model_key: str = "") -> Conversion:
    """Every part of the input is taken or listed. `model_key` says which is the model."""
    with ExitStack() as stack:
        found, inert = _of_a_trainer(source, stack) if source.is_dir() else _pickles.load(source)
        parts = _with_one_step(list(_parts_of(found, ())))
        if not (models := _models_among(parts, model_key)):
            raise CheckpointError(f"{source} {_without_a_model(found, parts, inert)}")
        if not model_key:
            _require_one_reading(source, parts, models)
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
            content.run.ranks = 1 if "random.cpu" in content.tensors else None
            content.write_checkpoint(target, {})
        except (AttributeError, KeyError, TypeError, ValueError, RuntimeError) as error:
            raise CheckpointError(
                f"{source} has a part that cannot be stored ({error!r:.200}). Save it without."
            ) from None
    lacking = [words for key, words in _OF_A_RESUME.items() if key not in content.tensors]
    return Conversion(taken, left_out, lacking if content.run.optimizers else [])


def _add_model(content: _layout.Content, part: _Part, prefix: str) -> list[str]:
    """Returns what it has left out."""
    kept = {
        name: value
        for name, value in part.value.items()
        if torch.is_tensor(value) or (name.endswith("_extra_state") and _is_plain(value))
    }
    # An averaging wrapper keeps its count beside the model.
    if (beside := [name for name in kept if not name.startswith("module.")]) in _COUNTS:
        del kept[beside[0]]
    content.add_weights(kept, prefix)
    return [".".join((*part.path, name)) for name in part.value if name not in kept]


def _add(content: _layout.Content, part: _Part) -> str | None:
    match part.kind:
        case "optimizer":
            content.add_optimizer(part.value)
            return f"optimizer.{len(content.run.optimizers) - 1}"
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
    """Finds them at any depth. What has no part in it stays whole."""
    kind, inner = _kind_of(value, path), list[_Part]()
    if kind in _KEYS:  # mmengine, for one, keeps the scaler in the optimizer's dict
        yield _Part(path, kind, {key: value[key] for key in _KEYS[kind]})
        for key in (key for key in value if key not in _KEYS[kind]):
            yield from _parts_of(value[key], (*path, str(key)))
        return
    if (
        kind in (None, "model")
        and isinstance(value, Mapping | list | tuple)
        and len(path) < _MOST_DEPTH
    ):
        for key, item in value.items() if isinstance(value, Mapping) else enumerate(value):
            inner += () if str(key).endswith("_extra_state") else _parts_of(item, (*path, str(key)))
    no_parts = (None, "progress.step") if kind else (None,)  # a model may have a count of steps
    has_parts = any(part.kind not in no_parts for part in inner)
    yield from inner if has_parts else [_Part(path, kind, value)]


def _with_one_step(parts: list[_Part]) -> list[_Part]:
    """The outermost count is the run's. The others will be listed as left out."""
    steps = [part.path for part in parts if part.kind == "progress.step"]
    steps.sort(key=lambda path: (len(path), _STEP_NAMES.index(path[-1])))
    return [part._replace(kind=None) if part.path in steps[1:] else part for part in parts]


def _kind_of(value: Any, path: tuple[str, ...]) -> str | None:
    if not isinstance(value, Mapping):
        if path[-2:] == ("rng_state", "cpu") and torch.is_tensor(value):
            return "random.cpu"
        is_step = type(value) is int and path and path[-1] in _STEP_NAMES
        return "progress.step" if is_step and not _SETTINGS_NAMES.search(".".join(path)) else None
    for kind, keys in (*_KEYS.items(), ("scheduler", ["_last_lr"])):
        if all(key in value for key in keys):
            return kind
    is_named = all(isinstance(key, str) for key in value)
    return "model" if is_named and any(map(torch.is_tensor, value.values())) else None


def _models_among(parts: list[_Part], key: str) -> dict[tuple[str, ...], str]:
    """Returns the prefix of each. Several, as for a GAN, become submodules under their keys."""
    models = [part for part in parts if part.kind == "model"]
    if key:
        models = [model for model in models if f"{model}.".startswith(f"{key}.")]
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
    rest = {path: [key for key in path[shared:] if key != "state_dict"] for path in paths}
    return {path: ".".join(("model", *keys, "")) for path, keys in rest.items()}


def _require_one_reading(
    source: Path, parts: list[_Part], models: Mapping[tuple[str, ...], str]
) -> None:
    """Beside the trained weights there may be their average, and only a name can tell which.

    `state_dict` does not tell, since mmengine and Lightning put the average there.
    """
    others = [part for part in parts if part.kind == "model" and part.path not in models]
    for chosen, other in product((part for part in parts if part.path in models), others):
        is_told = _AVERAGE_NAMES.search(str(other)) and chosen.path[-1:] != ("state_dict",)
        if not is_told and _are_two_versions(chosen.value, other.value):
            raise CheckpointError(
                f"{source} has two sets of the same weights, and either may be the trained one: "
                f"{chosen} and {other}. Name it with --model KEY. In a file of mmengine's, the "
                "trained ones are in ema_state_dict."
            )


def _are_two_versions(one: Mapping[str, Any], other: Mapping[str, Any]) -> bool:
    mine, theirs = (
        {n.removeprefix("module."): t for n, t in weights.items() if torch.is_tensor(t) and t.dim()}
        for weights in (one, other)
    )
    pairs = [(mine[name], theirs[name]) for name in mine.keys() & theirs.keys()]
    is_alike = 2 * len(pairs) > len(mine) and all(a.shape == b.shape for a, b in pairs)
    return is_alike and not all(torch.equal(a.to_dense(), b.to_dense()) for a, b in pairs)


def _is_plain(value: object) -> bool:
    return not any(
        leaf is _pickles.Inert or isinstance(leaf, _pickles.Inert) for leaf in tree_leaves(value)
    )


def _without_a_model(found: Any, parts: list[_Part], inert: list[str]) -> str:
    if keys := [str(part) for part in parts if part.kind == "model"]:
        return f"has no weights under that key. Give --model one of: {', '.join(keys)[:200]}."
    if isinstance(found, Mapping) and "adapter_config.json" in found:
        return f"holds a LoRA adapter, and not the whole model. {_weights.LORA_ADVICE}"
    if inert:
        return _pickles.needs_code(inert)
    if not isinstance(found, Mapping):
        return f"holds a {type(found).__name__}. Save model.state_dict() instead."
    return (
        f"holds no state dict of a model, only: {', '.join(map(str, found))[:200]}. "
        "Save model.state_dict() under the key 'model'."
    )


def _of_a_trainer(folder: Path, stack: ExitStack) -> tuple[dict[str, Any], list[str]]:
    """A file that is not read stands under its name, so that it is listed as left out."""
    found: dict[str, Any] = {}
    read: list[Path] = []
    for file in sorted(folder.iterdir()):
        if "model" not in found and re.fullmatch(r"model\.safetensors(\.index\.json)?", file.name):
            stored = stack.enter_context(_file.opened(file))
            found["model"], read = {key: stored[key] for key in stored.keys}, _file.shards_of(file)
        elif "model" not in found and file.name == "pytorch_model.bin":
            found["model"] = _pickles.load(file)[0]
        elif file.name in ("optimizer.pt", "scheduler.pt", "scaler.pt", "rng_state.pth"):
            found[file.stem] = _pickles.load(file)[0]
        elif file.name == "trainer_state.json":
            try:
                state = json.loads(file.read_bytes())
                found["global_step"] = state.pop("global_step")
            except (ValueError, LookupError, TypeError, AttributeError):
                raise CheckpointError(f"{file} has no global_step. Copy it again.") from None
            found |= {f"the rest of {file.name}": None} if state else {}
        else:
            found[file.name] = None
    return {name: part for name, part in found.items() if folder / name not in read}, []
