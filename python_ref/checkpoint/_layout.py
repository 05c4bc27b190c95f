"""This gives each part of a run its names in a checkpoint."""

import io
import pickle
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import msgspec
import numpy
import torch
from torch.utils._pytree import tree_map_only

from python_ref._files import kinds
from python_ref._files.output import Output
from python_ref.checkpoint import _file, _run
from python_ref.checkpoint._file import CheckpointError

VERSION = "2"
LABEL = "label."
# SGD makes a sparse one of sparse gradients. A dense copy would be summed in another order.
VELOCITY = "momentum_buffer"
_NEEDS_CODE = (pickle.PickleError, AttributeError, TypeError)
SCALER_KEYS = {
    "scale": float,
    "growth_factor": float,
    "backoff_factor": float,
    "growth_interval": int,
    "_growth_tracker": int,
}


def number(value: Any, kind: type = float) -> torch.Tensor:
    return torch.tensor(kind(value), dtype=torch.float64 if kind is float else torch.int64)


class Content:
    """This is the content of a file that is to be written."""

    def __init__(self) -> None:
        self.tensors: dict[str, torch.Tensor] = {}
        self.run = _run.Description()
        self._extras: dict[str, Any] = {}

    def add_weights(self, state_dict: Mapping[str, Any], prefix: str) -> None:
        for name, value in state_dict.items():
            if torch.is_tensor(value) and not name.endswith("_extra_state"):
                self.tensors[prefix + name] = value
            else:
                self._extras.setdefault("weights", {})[prefix + name] = value

    def add_optimizer(
        self,
        state_dict: Mapping[str, Any],
        kind: str | None = None,
        names: Sequence[list[str | None]] = (),
    ) -> None:
        """`names` has those of the parameters in each group."""
        index, groups = len(self.run.optimizers), state_dict["param_groups"]
        prefix, described, other_options = f"optimizer.{index}.", _run.Optimizer(kind), []
        for position, group in enumerate(groups):
            self.tensors[f"{prefix}group.{position}.lr"] = number(group.get("lr") or 0)
            options = {name: _run.encoded(group[name]) for name in group if name != "params"}
            if type(options.get("lr")) in (int, float):
                del options["lr"]
            described.groups.append(_run.Group(names[position] if names else None, options))
            # An option that is code, such as a function, stays the one that the program gives.
            unusual = (name for name in options if options[name] == _run.IN_EXTRAS)
            other_options.append({name: group[name] for name in unusual if _is_data(group[name])})
        # By position, since old versions of torch numbered parameters by their address.
        keys = [key for group in groups for key in group["params"]]
        rest = {key: state_dict["state"][key] for key in state_dict["state"].keys() - set(keys)}
        for position, key in enumerate(keys):
            for name, value in state_dict["state"].get(key, {}).items():
                slot = f"{prefix}state.{position}.{name}"
                if name == VELOCITY and torch.is_tensor(value) and value.is_sparse:
                    self.tensors[f"{slot}.indices"] = value._indices()
                    self.tensors[f"{slot}.values"] = value._values()
                    continue
                if torch.is_tensor(value) or isinstance(value, int | float):
                    tensor = value if torch.is_tensor(value) else torch.tensor(float(value))
                    self.tensors[slot] = tensor
                if not torch.is_tensor(value) or value.layout != torch.strided:
                    rest.setdefault(position, {})[name] = value
        if rest or any(other_options) or state_dict.keys() - {"state", "param_groups"}:
            others = {**state_dict, "state": rest, "param_groups": other_options}
            self._extras.setdefault("optimizers", {})[index] = others
        self.run.optimizers.append(described)

    def add_scheduler(self, state_dict: Mapping[str, Any]) -> None:
        self._extras.setdefault("schedulers", []).append(state_dict)

    def add_scaler(self, state_dict: Mapping[str, Any]) -> None:
        for key, kind in SCALER_KEYS.items():
            self.tensors[f"scaler.{key}"] = number(state_dict[key], kind)

    def write_checkpoint(self, file: Path, labels: Mapping[str, str]) -> None:
        run = msgspec.json.encode(self.run).decode()
        metadata = {"format": kinds.CHECKPOINT_FORMAT, "version": VERSION, "run": run}
        metadata |= {f"{LABEL}{key}": str(value) for key, value in labels.items()}
        self._write(Output(file, kinds.CHECKPOINT), metadata)

    def write_weights(self, file: Path) -> None:
        self._write(Output(file, kinds.WEIGHTS), {"format": "pt"})

    def _write(self, output: Output, metadata: Mapping[str, str]) -> None:
        extras = {_file.EXTRAS: self._packed_extras(output.path)} if self._extras else {}
        _file.write(output, self.tensors | extras, metadata)

    def _packed_extras(self, file: Path) -> torch.Tensor:
        try:
            return _packed(self._extras)
        except _NEEDS_CODE as error:
            what = re.search(r"GLOBAL (\S+)|$", str(error))
            raise CheckpointError(
                f"{file} was not written, since it could not be loaded without running code "
                f"({(what and what[1]) or error}). Keep only tensors and plain values in it."
            ) from None


def _packed(value: Any) -> torch.Tensor:
    plain = tree_map_only(numpy.generic, lambda number: number.item(), value)
    torch.save(plain, stream := io.BytesIO())
    _file.read_extras(packed := torch.frombuffer(stream.getbuffer(), dtype=torch.uint8))
    return packed


def _is_data(value: Any) -> bool:
    try:
        _packed(value)
    except _NEEDS_CODE:
        return False
    return True
