"""The names in a checkpoint. docs/checkpoints.md is the manual."""

import io
import pickle
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy
import torch
from torch.utils._pytree import tree_map_only

from python_ref.checkpoint import _file
from python_ref.checkpoint._file import CheckpointError

FORMAT, VERSION = "amp-parity-checkpoint", "1"
LABEL = "label."
SCALER_KEYS = {
    "scale": float,
    "growth_factor": float,
    "backoff_factor": float,
    "growth_interval": int,
    "_growth_tracker": int,
}
EXTRAS = "__python__"  # all that is no plain tensor, and that only Python can use
IN_JAVA = (torch.optim.Adam, torch.optim.AdamW, torch.optim.SGD, torch.optim.RMSprop)


def metadata(labels: Mapping[str, str]) -> dict[str, str]:
    return {"format": FORMAT, "version": VERSION} | {
        f"{LABEL}{k}": str(v) for k, v in labels.items()
    }


def number(value: Any, kind: type = float) -> torch.Tensor:
    return torch.tensor(kind(value), dtype=torch.float64 if kind is float else torch.int64)


def read_extras(stored: torch.Tensor) -> Any:
    return torch.load(io.BytesIO(stored.numpy().tobytes()), "cpu", weights_only=True)


class Content:
    """Of a file that is to be written."""

    def __init__(self) -> None:
        self.tensors: dict[str, torch.Tensor] = {}
        self.optimizers = 0
        self._extras: dict[str, Any] = {}

    def add_weights(self, state_dict: Mapping[str, Any], prefix: str) -> None:
        for name, value in state_dict.items():
            if torch.is_tensor(value) and not name.endswith("_extra_state"):
                self.tensors[prefix + name] = value
            else:
                self._extras.setdefault("weights", {})[prefix + name] = value

    def add_optimizer(self, state_dict: Mapping[str, Any], kind: type | None = None) -> None:
        prefix, groups = f"optimizer.{self.optimizers}.", state_dict["param_groups"]
        for position, group in enumerate(groups):
            self.tensors[f"{prefix}group.{position}.lr"] = number(group.get("lr") or 0)
        # By position, since old versions of torch numbered parameters by their address.
        keys = [key for group in groups for key in group["params"]]
        rest = {key: state_dict["state"][key] for key in state_dict["state"].keys() - set(keys)}
        for position, key in enumerate(keys):
            for name, value in state_dict["state"].get(key, {}).items():
                if torch.is_tensor(value) or isinstance(value, int | float):
                    tensor = value if torch.is_tensor(value) else torch.tensor(float(value))
                    self.tensors[f"{prefix}state.{position}.{name}"] = tensor
                if not torch.is_tensor(value) or value.layout != torch.strided:
                    rest.setdefault(position, {})[name] = value
        is_plain = all("initial_lr" not in g and type(g.get("lr")) in (int, float) for g in groups)
        if rest or not is_plain or kind not in (None, *IN_JAVA):
            options = [{k: v for k, v in group.items() if k != "params"} for group in groups]
            self._extras.setdefault("optimizers", {})[self.optimizers] = dict(state_dict) | {
                "state": rest, "param_groups": options, "kind": kind and kind.__name__,
            }  # fmt: skip
        self.optimizers += 1

    def add_scheduler(self, state_dict: Mapping[str, Any]) -> None:
        self._extras.setdefault("schedulers", []).append(state_dict)

    def add_scaler(self, state_dict: Mapping[str, Any]) -> None:
        for key, kind in SCALER_KEYS.items():
            self.tensors[f"scaler.{key}"] = number(state_dict[key], kind)

    def write(self, file: Path, metadata: Mapping[str, str]) -> None:
        extras = {EXTRAS: self._packed_extras(file)} if self._extras else {}
        _file.write(file, self.tensors | extras, metadata)

    def _packed_extras(self, file: Path) -> torch.Tensor:
        try:
            plain = tree_map_only(numpy.generic, lambda value: value.item(), self._extras)
            torch.save(plain, stream := io.BytesIO())
            read_extras(packed := torch.frombuffer(stream.getbuffer(), dtype=torch.uint8))
        except (pickle.PickleError, AttributeError, TypeError) as error:
            what = re.search(r"GLOBAL (\S+)|$", str(error))
            raise CheckpointError(
                f"{file} was not written, since it could not be loaded without running code "
                f"({(what and what[1]) or error}). Keep only tensors and plain values in it."
            ) from None
        return packed
