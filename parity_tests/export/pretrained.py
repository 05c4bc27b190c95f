"""This describes the folder that `save_pretrained` writes, so that Java can write it too.

We know nothing of any architecture. The model's own library saves it into a scratch folder, and we
take the tensors as they are about to be written. transformers and peft are not our dependencies,
so they are used only if the user's code has imported them.
"""

import copy
import io
import sys
import warnings
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, redirect_stderr
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any
from unittest import mock

import torch
from torch import Tensor, nn

from parity_tests.export.origins import Origin, Origins, checksum, names_in

_CLASSES = {"transformers.modeling_utils": "PreTrainedModel", "peft.peft_model": "PeftModel"}
_CONFIGS = {"config.json", "generation_config.json", "adapter_config.json"}
_MODEL_CARD = "README.md"
_WRAPPER = "wrapper.safetensors"
_ONE_SHARD = 2**62


class _Refusal(Exception):
    pass


def describe(model: nn.Module) -> dict[str, Any] | None:
    """Returns the field `pretrained` of an exported file, or None if no part is Hugging Face's.

    If the folder would not load as this model, the result has only a `refusal` in full sentences.
    """
    parts = dict(_outermost_parts(model))
    if not parts:
        return None
    try:
        with warnings.catch_warnings(action="ignore"), redirect_stderr(io.StringIO()):
            return _folder(model, *_the_trained_one(parts))
    except _Refusal as refusal:
        return {"refusal": str(refusal)}
    except Exception as error:  # the model can still be trained, and saved in our own way
        return {"refusal": f"Its save_pretrained fails with {type(error).__name__}: {error}"}


def _outermost_parts(module: nn.Module, prefix: str = "") -> Iterator[tuple[str, nn.Module]]:
    classes = [getattr(sys.modules[home], c) for home, c in _CLASSES.items() if home in sys.modules]
    if isinstance(module, tuple(classes)):
        yield prefix, module
    else:
        for name, child in module.named_children():
            yield from _outermost_parts(child, f"{prefix}{name}.")


def _the_trained_one(parts: dict[str, nn.Module]) -> tuple[str, nn.Module]:
    """A frozen one beside it, such as a teacher, counts as a part of the wrapper."""
    trained = {at: m for at, m in parts.items() if any(p.requires_grad for p in m.parameters())}
    candidates = {module: prefix for prefix, module in (trained or parts).items()}
    if len(candidates) > 1:
        names = _listed([prefix.rstrip(".") for prefix in candidates.values()])
        raise _Refusal(f"It has several Hugging Face models ({names}), and a folder holds one.")
    ((module, prefix),) = candidates.items()
    return prefix, module


def _folder(model: nn.Module, prefix: str, part: Any) -> dict[str, Any]:
    state = {k: v for k, v in model.state_dict(keep_vars=True).items() if isinstance(v, Tensor)}
    with Origins(state) as origins:
        configs, file, tensors = _saved(part)
    if "config.json" in configs:
        _require_what_its_config_builds(part)
    saved: dict[str, Origin] = {}
    for name, tensor in tensors.items():
        if (origin := origins.of(tensor)) is None:
            raise _Refusal(f"Its save_pretrained computes {name}, which Java cannot repeat.")
        saved[name] = origin
    inside = {id(tensor) for name, tensor in state.items() if name.startswith(prefix)}
    wrapper = {name: name for name, tensor in state.items() if id(tensor) not in inside}
    kept = {id(state[name]) for origin in saved.values() for name in names_in(origin)}
    omitted = {name: tensor for name, tensor in state.items() if id(tensor) in inside - kept}
    if trained := [name for name, tensor in omitted.items() if tensor.requires_grad]:
        raise _Refusal(
            f"Its save_pretrained leaves out {_listed(trained)}, which is trained. Freeze it, or"
            " name its module in an adapter's modules_to_save, and export again."
        )
    return {
        "configs": configs,
        "tensors": {file: saved} | ({_WRAPPER: wrapper} if wrapper else {}),
        "omitted": {name: checksum(tensor) for name, tensor in omitted.items()},
    }


def _saved(part: Any) -> tuple[dict[str, str], str, dict[str, Tensor]]:
    """Returns the configurations' texts, and the name and the tensors of the weights' file."""
    files: dict[Path, dict[str, Tensor]] = {}

    def take(tensors: dict[str, Tensor], file: str, metadata: object = None) -> None:
        files[Path(file)] = dict(tensors)

    with TemporaryDirectory() as scratch, _configs_kept(part), ExitStack() as patches:
        for home in _CLASSES.keys() & sys.modules.keys():
            patches.enter_context(mock.patch.object(sys.modules[home], "safe_save_file", take))
        part.save_pretrained(scratch, **_options(part))
        ((file, tensors),) = files.items()
        # PEFT gives an adapter with a name of its own a subfolder, which is the one that loads.
        written = {path.name: path for path in file.parent.iterdir() if path.name != _MODEL_CARD}
        if others := sorted(written.keys() - _CONFIGS):
            raise _Refusal(f"Its folder needs {_listed(others)}, and Java writes no such files.")
        configs = {name: path.read_text("utf-8") for name, path in sorted(written.items())}
    return configs, file.name, tensors


def _options(part: Any) -> dict[str, Any]:
    if not hasattr(type(part), "get_base_model"):  # it is no PeftModel
        return {"max_shard_size": _ONE_SHARD}
    if len(active := list(part.active_adapters)) != 1:
        raise _Refusal(
            f"It has several active adapters ({_listed(active)}), and a folder holds one."
        )
    return {"selected_adapters": active}


@contextmanager
def _configs_kept(part: Any) -> Iterator[None]:
    """save_pretrained notes the dtype, the class and the base model in the live configurations."""
    own = [getattr(part, name, None) for name in ("config", "generation_config")]
    with ExitStack() as patches:
        for config in [*own, *getattr(part, "peft_config", {}).values()]:
            patches.enter_context(mock.patch.dict(getattr(config, "__dict__", {})))
        yield


def _require_what_its_config_builds(part: Any) -> None:
    """from_pretrained would give a layer that the user has replaced random weights, and go on."""
    try:
        with torch.random.fork_rng(devices=[]), torch.device("meta"):
            built = type(part)(copy.deepcopy(part.config))
    except TypeError:  # a subclass with further arguments, which only its author can build
        return
    ours, theirs = ({(k, v.shape) for k, v in m.state_dict().items()} for m in (part, built))
    if changed := sorted({name for name, _ in ours ^ theirs}):
        raise _Refusal(
            f"from_pretrained would build a model that differs from it in {_listed(changed)}."
            " Put layers of your own in a module around it, and add adapters with get_peft_model."
        )


def _listed(names: list[str]) -> str:
    return ", ".join(names[:3]) + (f" and {len(names) - 3} more" if len(names) > 3 else "")
