"""This reads what `torch.save` wrote, without running any code from it."""

import collections
import io
import pickle
import re
import zipfile
from functools import partial
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import torch

from python_ref.checkpoint._file import CheckpointError

_MOST_CLASSES = 100
# All that a file of a later pickle protocol may call. Each only builds a value from its arguments.
_BUILDERS: dict[str, Any] = {
    "collections.Counter": collections.Counter,
    "collections.OrderedDict": collections.OrderedDict,
    "torch.Size": torch.Size,
    "torch._utils._rebuild_parameter": torch._utils._rebuild_parameter,
    "torch._utils._rebuild_sparse_tensor": torch._utils._rebuild_sparse_tensor,
    "torch._utils._rebuild_tensor_v2": torch._utils._rebuild_tensor_v2,
    "torch.serialization._get_layout": torch.serialization._get_layout,
}


class Inert:
    """Stands in for any class or function that the file names, and does nothing."""

    def __init__(self, *arguments: object) -> None:
        pass

    def __setstate__(self, state: object) -> None:
        pass

    def __setitem__(self, key: object, value: object) -> None:
        pass

    def extend(self, items: object) -> None:
        pass


def load(source: Path) -> tuple[Any, list[str]]:
    """Returns its content, and the names of what `Inert` stands for in it."""
    start, names = _start_of(source), list[str]()
    while True:
        try:
            with torch.serialization.safe_globals([(Inert, name) for name in names]):
                is_zip = start.startswith(b"PK")
                if _protocol_of(source) > 2:
                    return _load_a_later_protocol(source, is_zip, names), names
                return torch.load(source, "cpu", weights_only=True, mmap=is_zip), names
        except Exception as error:  # a damaged file can raise anything
            wanted = re.search(r"GLOBAL (\S+)", str(error))
            if wanted and wanted[1] not in names and len(names) < _MOST_CLASSES:
                names.append(wanted[1])
            else:
                raise CheckpointError(f"{source} {_cause(error, names)}") from None


def needs_code(names: list[str]) -> str:
    return (
        f"needs code to be run ({', '.join(names[-3:])}), which is never done. "
        "Where you trust it, load it and save only state dicts and plain numbers."
    )


def _start_of(source: Path) -> bytes:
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
    return start


def _load_a_later_protocol(source: Path, is_zip: bool, names: list[str]) -> Any:
    """torch's safe reader knows only protocol 2, so this uses pickle's, with nothing to call."""

    class Unpickler(pickle.Unpickler):
        def find_class(self, module: str, name: str) -> Any:
            if (builder := _BUILDERS.get(f"{module}.{name}")) is not None:
                return partial(builder)  # a copy, since a file can set its attributes
            if module == "torch" and isinstance(dtype := vars(torch).get(name), torch.dtype):
                return dtype
            names.append(f"{module}.{name}")
            return Inert

    reader = SimpleNamespace(
        __name__="pickle", Unpickler=Unpickler, load=lambda file, **_: Unpickler(file).load()
    )
    # From memory, torch does not try to unpack an old file as an archive.
    file = source if is_zip else io.BytesIO(source.read_bytes())
    return torch.load(file, "cpu", reader, weights_only=False, mmap=is_zip)


def _cause(error: Exception, names: list[str]) -> str:
    if isinstance(error, pickle.UnpicklingError) and names:
        return needs_code(names)
    if "TorchScript" in str(error):
        return "is TorchScript. Save its state_dict() instead."
    return "is truncated or damaged. Copy it again."


def _protocol_of(source: Path) -> int:
    if not zipfile.is_zipfile(source):
        return _start_of(source)[1:2][0]
    with zipfile.ZipFile(source) as archive:
        pickles = (name for name in archive.namelist() if name.endswith("data.pkl"))
        return max((archive.open(name).read(2)[-1] for name in pickles), default=0)
