"""The names in a checkpoint. docs/checkpoints.md is the manual."""

from collections.abc import Iterator, Mapping
from typing import Any

import torch

FORMAT, VERSION = "amp-parity-checkpoint", "1"
LABEL = "label."
SCALER_KEYS = {
    "scale": float,
    "growth_factor": float,
    "backoff_factor": float,
    "growth_interval": int,
    "_growth_tracker": int,
}

Named = Iterator[tuple[str, torch.Tensor]]


def metadata(labels: Mapping[str, str]) -> dict[str, str]:
    return {"format": FORMAT, "version": VERSION} | {LABEL + key: labels[key] for key in labels}


def number(value: Any, kind: type = float) -> torch.Tensor:
    return torch.tensor(kind(value), dtype=torch.float64 if kind is float else torch.int64)


def of_optimizer(index: int, state_dict: Mapping[str, Any]) -> Named:
    groups = state_dict["param_groups"]
    for position, group in enumerate(groups):
        yield f"optimizer.{index}.group.{position}.lr", number(group["lr"])
    # By position, since old versions of torch numbered parameters by their address.
    for position, key in enumerate(key for group in groups for key in group["params"]):
        for name, value in state_dict["state"].get(key, {}).items():
            if value is not None:
                tensor = value if torch.is_tensor(value) else torch.tensor(float(value))
                yield f"optimizer.{index}.state.{position}.{name}", tensor


def of_scaler(state_dict: Mapping[str, Any]) -> Named:
    for key, kind in SCALER_KEYS.items() if state_dict else ():
        yield f"scaler.{key}", number(state_dict[key], kind)
