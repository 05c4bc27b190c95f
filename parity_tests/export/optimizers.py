"""This describes a user's optimizer in Java's terms."""

from typing import Any

import torch

from parity_tests.errors import CouldNotRun
from parity_tests.export.function import Setup

_KINDS = {
    torch.optim.Adam: "Adam",
    torch.optim.AdamW: "Adam",
    torch.optim.SGD: "Sgd",
    torch.optim.RMSprop: "RmsProp",
}
_OPTIONS = (
    "eps", "weight_decay", "amsgrad", "momentum", "dampening", "nesterov", "alpha", "centered",
)  # fmt: skip
_NOT_IN_JAVA = ("maximize", "capturable", "differentiable")
_DTYPES = {
    torch.float64: "Double",
    torch.float32: "Float",
    torch.float16: "Half",
    torch.bfloat16: "BFloat16",
}


def describe(setup: Setup) -> dict[str, Any]:
    optimizer, name = setup.optimizer, type(setup.optimizer).__name__
    if type(optimizer) not in _KINDS:
        raise CouldNotRun(f"Java has no optimizer {name}. Use torch's Adam, AdamW, SGD or RMSprop.")
    kind, groups = _KINDS[type(optimizer)], optimizer.param_groups
    fused = {bool(group.get("fused")) for group in groups}
    lacking = [key for key in _NOT_IN_JAVA for group in groups if group.get(key)]
    if len(fused) > 1 or (True in fused and kind != "Adam"):
        lacking.append("fused")
    tensors = (key for key in ("lr", *_OPTIONS) for g in groups if torch.is_tensor(g.get(key)))
    lacking += [f"tensor as its {key}" for key in tensors]
    if lacking:
        raise CouldNotRun(f"Java's {name} has no {lacking[0]}. Make the optimizer without it.")
    if any(optimizer.state.values()):
        raise CouldNotRun("The optimizer has state already. Return a new one, and use --resume.")
    if isinstance(setup.scheduler, torch.optim.lr_scheduler.ReduceLROnPlateau):
        raise CouldNotRun(
            "ReduceLROnPlateau needs a metric. Use a scheduler whose step() takes none."
        )
    names = {parameter: name for name, parameter in setup.model.named_parameters()}
    if any(parameter not in names for group in groups for parameter in group["params"]):
        raise CouldNotRun(
            "The optimizer has a parameter that the model has not. Put it in the model."
        )
    return {
        "kind": kind,
        "fused": True in fused,
        "parameters": [[names[parameter] for parameter in group["params"]] for group in groups],
        "groups": groups_of(optimizer),
    }


def groups_of(optimizer: torch.optim.Optimizer) -> list[dict[str, Any]]:
    """A scheduler can move more than the rate."""
    return [
        {"lr": float(group["lr"]), "decoupled": group.get("decoupled_weight_decay", False)}
        | {key: group[key] for key in _OPTIONS if key in group}
        | _betas_of(group)
        for group in optimizer.param_groups
    ]


def _betas_of(group: dict[str, Any]) -> dict[str, Any]:
    """A tensor gives other bits than a number, and a scheduler may replace only one of the two."""
    betas: dict[str, Any] = {}
    for name, beta in zip(("beta1", "beta2"), group.get("betas", ()), strict=False):
        betas[name] = float(beta)
        if torch.is_tensor(beta):
            betas[f"{name}_dtype"] = _DTYPES[beta.dtype]
    return betas
