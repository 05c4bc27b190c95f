"""This restores optimizers and their options, or says how they differ from the saved ones."""

import inspect
from collections.abc import Mapping, Sequence
from functools import partial
from itertools import zip_longest
from typing import Any

import torch
from torch import Tensor
from torch.nn.parameter import is_lazy
from torch.optim import Optimizer
from torch.utils._pytree import tree_leaves

from python_ref.checkpoint import _run, _weights
from python_ref.checkpoint._layout import VELOCITY
from python_ref.checkpoint._plan import Keys, LoadPlan, stripped

_PREFIX = "optimizer."
_IN_JAVA = (torch.optim.Adam, torch.optim.AdamW, torch.optim.SGD, torch.optim.RMSprop)
# The constructor or the class decides these, and so a load cannot.
_FIXED = ("fused", "decoupled_weight_decay")
# Older versions of torch saved none of these.
_FLAGS = {*_FIXED, "foreach", "maximize", "capturable", "differentiable"}
_TORCHS_OPTIONS = {
    option
    for kind in vars(torch.optim).values()
    if inspect.isclass(kind)
    for option in inspect.signature(kind).parameters
}


def kind_of(optimizer: Optimizer) -> str:
    """Adam with decoupled decay is AdamW, as in Java."""
    groups = optimizer.param_groups
    if type(optimizer) is torch.optim.Adam and all(g["decoupled_weight_decay"] for g in groups):
        return "torch.optim.AdamW"
    return _run.class_name(optimizer)


def has_one_left_out(optimizers: Sequence[Optimizer]) -> bool:
    """A wrapper such as SAM's may hold an optimizer whose state its state dict lacks."""
    saved = {id(leaf) for optimizer in optimizers for leaf in tree_leaves(optimizer.state_dict())}
    held = (part for optimizer in optimizers for part in vars(optimizer).values())
    states = [list(inner.state.values()) for inner in held if isinstance(inner, Optimizer)]
    return any(torch.is_tensor(leaf) and id(leaf) not in saved for leaf in tree_leaves(states))


def plan_optimizers(
    plan: LoadPlan, optimizers: Sequence[Optimizer], model: torch.nn.Module
) -> None:
    keys, names = plan.under(_PREFIX), _weights.names_of_parameters(model)
    for index, optimizer in enumerate(optimizers):
        described = (*plan.run.optimizers[index:], _run.Optimizer())[0]
        saved = {"state": {}, "param_groups": []} | plan.extras.get("optimizers", {}).get(index, {})
        kind_in_version_1 = saved.pop("kind", None)
        if plan.run.python_is_outdated:
            saved["state"] = {}
        groups = optimizer.state_dict()["param_groups"]
        options = [
            _saved_options(plan, keys, f"{index}.group.{position}.", *parts)
            for position, parts in enumerate(
                zip_longest(groups, described.groups, saved["param_groups"])
            )
            if position < len(groups)
        ]
        if described.kind not in (None, kind_of(optimizer)):
            difference = f"was a {described.kind}, not a {kind_of(optimizer)}"
        elif kind_in_version_1 not in (None, type(optimizer).__name__):
            difference = f"was a {kind_in_version_1}, not a {type(optimizer).__name__}"
        else:
            is_named = bool(described.kind or kind_in_version_1)
            difference = _in_options(groups, options, is_named) or _in_order(
                optimizer, described, names
            )
        if difference:
            plan.note("other settings", f"optimizer {index} {difference}")
            keys = {key: keys[key] for key in keys if not key.startswith(f"{index}.")}
            continue
        for group, its_options in zip(groups, options, strict=True):
            group |= its_options
        _plan_parameters(plan, keys, index, optimizer, saved | {"param_groups": groups})
    for name in keys:
        plan.note("unexpected", _PREFIX + name)


def _saved_options(
    plan: LoadPlan,
    keys: Keys,
    prefix: str,
    present: Mapping[str, Any],
    described: _run.Group | None,
    in_extras: Mapping[str, Any] | None,
) -> dict[str, Any]:
    """Version 1 has only the rate, unless its extras have all the options."""
    options, rate = dict(in_extras or {}), plan.number(keys, _PREFIX, f"{prefix}lr")
    if described and described.options:
        options["lr"] = options.get("lr") if "lr" in described.options else rate
        for name, option in described.options.items():
            if option != _run.IN_EXTRAS:
                options[name] = _run.decoded(option, present.get(name))
    elif "lr" not in options:
        like = present.get("lr")
        options["lr"] = like.new_tensor(rate) if torch.is_tensor(like) else rate
    return options


def _in_options(groups: list[dict[str, Any]], saved: list[dict[str, Any]], is_named: bool) -> str:
    """Where the file does not name the class, the names of its options tell."""
    for group, options in zip(groups, saved, strict=True):
        for name in _FIXED:
            if name in options and bool(options[name]) != bool(group.get(name)):
                return f"had {name}={bool(options[name])}, not {bool(group.get(name))}"
        odd = (group.keys() ^ options.keys()) & _TORCHS_OPTIONS - _FLAGS - {"params", "lr"}
        if odd and not is_named and options.keys() != {"lr"}:
            return f"was of another kind, since only one of the two has {', '.join(sorted(odd))}"
    return ""


def _in_order(
    optimizer: Optimizer, described: _run.Optimizer, names: dict[Tensor, list[str]]
) -> str:
    if len(described.groups) not in (0, len(optimizer.param_groups)):
        return f"had {len(described.groups)} parameter groups, not {len(optimizer.param_groups)}"
    for position, (group, saved) in enumerate(
        zip(optimizer.param_groups, described.groups, strict=False)
    ):
        if saved.parameters is None:
            continue
        if len(saved.parameters) != len(group["params"]):
            counts = f"{len(saved.parameters)} parameters in group {position}"
            return f"had {counts}, not {len(group['params'])}"
        for name, parameter in zip(saved.parameters, group["params"], strict=True):
            if name not in (present := names.get(parameter, [None])):
                was, now = (n or "a parameter outside the model" for n in (name, present[0]))
                return f"had its parameters in another order: {was} where this one has {now}"
    return ""


def _plan_parameters(
    plan: LoadPlan, keys: Keys, index: int, optimizer: Optimizer, saved: dict[str, Any]
) -> None:
    groups = zip(optimizer.param_groups, saved["param_groups"], strict=True)
    slots = ((parameter, options) for group, options in groups for parameter in group["params"])
    for position, (parameter, options) in enumerate(slots):
        if (outside := f"{index}.parameter.{position}") in keys:
            values = plan.take(keys, _PREFIX, outside, parameter.shape)
            plan.changes.append(partial(parameter.detach().copy_, values))
        prefix, names = f"{index}.state.{position}.", _state_names(optimizer, options)
        state = _sparse_velocity(plan, keys, prefix, parameter)
        state |= _state_of(plan, keys, prefix, parameter, names)
        if state := state | saved["state"].get(position, {}):
            saved["state"][position] = state
    plan.changes.append(partial(_load, optimizer, saved))


def _sparse_velocity(plan: LoadPlan, keys: Keys, prefix: str, parameter: Tensor) -> dict[str, Any]:
    names = [f"{prefix}{VELOCITY}.{part}" for part in ("indices", "values")]
    if not all(name in keys for name in names):
        return {}
    indices, values = (plan.stored[keys.pop(name)].clone() for name in names)
    try:
        velocity = torch.sparse_coo_tensor(indices, values, parameter.shape, check_invariants=True)
    except RuntimeError:
        plan.note("misshapen", _PREFIX + prefix + VELOCITY)
        return {}
    return {VELOCITY: velocity}


def _state_of(
    plan: LoadPlan, keys: Keys, prefix: str, parameter: Tensor, names: list[str] | None
) -> dict[str, Any]:
    if names is None:
        return {name: plan.take(keys, _PREFIX, prefix + name) for name in stripped(keys, prefix)}
    # A parameter that was never stepped has no state; any other has all of it.
    shape = None if is_lazy(parameter) else parameter.shape
    return {
        name: plan.take(keys, _PREFIX, prefix + name, () if name == "step" else shape)
        for name in (names if any(prefix + name in keys for name in names) else ())
    }


def _load(optimizer: Optimizer, state_dict: dict[str, Any]) -> None:
    optimizer.state.clear()  # first, to make room
    parameters = [parameter for group in optimizer.param_groups for parameter in group["params"]]
    states = [state_dict["state"].get(position, {}) for position in range(len(parameters))]
    for parameter, state in zip(parameters, states, strict=True):
        state |= {name: _copied(value, parameter) for name, value in state.items()}
    optimizer.load_state_dict(state_dict)
    # It has cast all but the step to the parameter's dtype, though an optimizer may keep float32.
    for parameter, state in zip(parameters, states, strict=True):
        for name, value in state.items():
            loaded = optimizer.state[parameter].get(name)
            if name != "step" and torch.is_tensor(value) and torch.is_tensor(loaded):
                optimizer.state[parameter][name] = value.to(loaded.device)


def _copied(value: Any, parameter: Tensor) -> Any:
    """Copies it out of the file in the parameter's memory format, which fused kernels need."""
    if not torch.is_tensor(value) or value.layout != torch.strided:
        return value
    if value.shape != parameter.shape or not value.dim():
        return value.clone()
    return torch.empty_like(parameter, dtype=value.dtype, requires_grad=False).copy_(value)


def _state_names(optimizer: Optimizer, group: Mapping[str, Any]) -> list[str] | None:
    """Names the state of a stepped parameter. It is None for an optimizer that Java lacks."""
    velocity = [VELOCITY] if group.get("momentum") else []
    match optimizer if type(optimizer) in _IN_JAVA else None:
        case torch.optim.Adam():  # and AdamW
            return [
                "step",
                "exp_avg",
                "exp_avg_sq",
                *(["max_exp_avg_sq"] if group["amsgrad"] else []),
            ]
        case torch.optim.RMSprop():
            return ["step", "square_avg", *(["grad_avg"] if group["centered"] else []), *velocity]
        case torch.optim.SGD():
            return velocity
    return None
