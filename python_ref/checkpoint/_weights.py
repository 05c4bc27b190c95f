"""This matches the names in a file with those of a model."""

import re
from collections.abc import Iterable, Mapping
from typing import Any

import torch
from torch.nn.parameter import is_lazy

LORA_ADVICE = (
    "Put it on its base model with peft's PeftModel.from_pretrained, and write that whole model "
    "with python_ref.checkpoint.save_weights."
)


def matched(stored: Iterable[str], model: torch.nn.Module) -> tuple[dict[str, str], list[str]]:
    """Maps the model's names to those in the file, and lists the file's other names."""
    wanted, given = model.state_dict(keep_vars=True), {name: name for name in stored}
    ours = {name: name for name in wanted}
    if given.keys() != ours.keys():
        given, ours = _unwrapped(given), _unwrapped(ours)
    sources = {name: given.pop(key) for key, name in ours.items() if key in given}
    # Most writers store a tied weight only once.
    by_place = {_place(wanted[name]): source for name, source in sources.items()}
    for name in wanted.keys() - sources.keys():
        if (place := _place(wanted[name])) and place in by_place:
            sources[name] = by_place[place]
    # Older versions of a model may have saved what it now computes. Hugging Face's say so.
    computed = _unwrapped(dict(model.named_buffers(remove_duplicate=False)))
    outdated = getattr(model, "_keys_to_ignore_on_load_unexpected", None) or ()
    others = (key for key in given if key not in computed)
    return sources, [key for key in others if not any(re.search(old, key) for old in outdated)]


def names_of_parameters(model: torch.nn.Module) -> dict[torch.Tensor, list[str]]:
    """A tied parameter has several. A wrapper around the whole model changes none."""
    names: dict[torch.Tensor, list[str]] = {}
    for name, parameter in _unwrapped(dict(model.named_parameters(remove_duplicate=False))).items():
        names.setdefault(parameter, []).append(name)
    return names


def advice_on(unexpected: Iterable[str]) -> str:
    """Someone else's file may be right for the model, and only need its library to load it."""
    if any(".lora_" in name for name in unexpected):
        return f"It holds a LoRA adapter. {LORA_ADVICE}"
    return (
        "If it is from Hugging Face, it may have older names, which from_pretrained changes as it "
        "loads. Load it that way, and write it anew with python_ref.checkpoint.save_weights."
    )


def _place(value: Any) -> object:
    if not torch.is_tensor(value):
        return None
    if is_lazy(value) or value.layout != torch.strided or not value.data_ptr():
        return id(value)
    return value.data_ptr(), value.shape, value.stride()


def _unwrapped(named: Mapping[str, Any]) -> dict[str, Any]:
    """Strips the prefixes that data-parallel and compiled models put before every key."""
    for wrapper in ("module.", "_orig_mod."):
        if named and all(key.startswith(wrapper) for key in named):
            return _unwrapped({key.removeprefix(wrapper): item for key, item in named.items()})
    return dict(named)
