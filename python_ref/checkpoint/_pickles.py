"""Reads what `torch.save` wrote, without running any code from it."""

import pickle
import re
import zipfile
from pathlib import Path
from typing import Any

import torch

from python_ref.checkpoint._file import CheckpointError

_MOST_CLASSES = 100


class Inert:
    """Stands in for any class or function that the file names, and does nothing."""

    def __init__(self, *arguments: object) -> None:
        pass

    def __setstate__(self, state: object) -> None:
        pass


def load(source: Path) -> tuple[Any, list[str]]:
    """Its content, and the names of what `Inert` stands for in it."""
    start, names = _start_of(source), list[str]()
    while True:
        try:
            with torch.serialization.safe_globals([(Inert, name) for name in names]):
                is_zip = start.startswith(b"PK")
                return torch.load(source, "cpu", weights_only=True, mmap=is_zip), names
        except Exception as error:  # a damaged file can raise anything
            wanted = re.search(r"GLOBAL (\S+)", str(error))
            if wanted and wanted[1] not in names and len(names) < _MOST_CLASSES:
                names.append(wanted[1])
            else:
                raise CheckpointError(f"{source} {_cause(source, error, names)}") from None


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


def _cause(source: Path, error: Exception, names: list[str]) -> str:
    if isinstance(error, pickle.UnpicklingError) and (protocol := _protocol_of(source)) > 2:
        return (
            f"was saved with pickle_protocol={protocol}, which torch cannot read without running "
            "code. Where you trust it, load it and save it with the default protocol."
        )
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
