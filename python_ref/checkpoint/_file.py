"""safetensors files that are written atomically, and checked before they are read."""

import os
import re
import shutil
import zlib
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, BinaryIO

import safetensors
import safetensors.torch
import torch

_LARGEST_HEADER = 2**25
_BLANK = "00000000"
_CHECKSUM = re.compile(rb'"crc32":"([0-9a-f]{8})"')


class CheckpointError(Exception):
    """A file cannot be saved or loaded. The message names it and the cause; nothing has changed."""


def write(file: Path, tensors: Mapping[str, torch.Tensor], metadata: Mapping[str, str]) -> None:
    """Whatever happens, the path has the old file or the new one."""
    # A folder, since safetensors may make temporary files of its own beside the one it writes.
    workshop = file.with_name(f"{file.name}.{os.getpid()}.partial")
    partial = workshop / "file"
    try:
        workshop.mkdir(parents=True, exist_ok=True)
        _remove_abandoned(file)
        safetensors.torch.save_file(
            dict(_storable(tensors)), partial, {**metadata, "crc32": _BLANK}
        )
        with partial.open("r+b") as stream:
            position, checksum = _checksum(stream)
            stream.seek(position)
            stream.write(checksum.encode())
            stream.flush()
            os.fsync(stream.fileno())
        partial.chmod(workshop.stat().st_mode & 0o666)  # as the umask would have it
        partial.replace(file)
    except (OSError, safetensors.SafetensorError) as error:
        raise CheckpointError(
            f"{file} cannot be written ({error}), and is as it was. "
            "Make room, or choose another path."
        ) from None
    finally:
        shutil.rmtree(workshop, ignore_errors=True)


@contextmanager
def opened(file: Path) -> Iterator[Any]:
    """A `safe_open` handle, which maps the file and copies nothing."""
    try:
        with file.open("rb") as stream:
            _check_start(file, stream.read(9))
            with _open(file) as handle:
                stored = (handle.metadata() or {}).get("crc32")
                if stored is not None and _checksum(stream)[1] != stored:
                    raise _damaged(file, "fails its checksum")
                yield handle
    except OSError as error:
        raise CheckpointError(
            f"{file} cannot be read ({error.strerror}). Check the path."
        ) from None


def _open(file: Path) -> Any:
    try:
        return safetensors.safe_open(file, "pt")
    except safetensors.SafetensorError as error:
        raise _damaged(file, f"is truncated, or has a malformed header ({error})") from None


def _check_start(file: Path, start: bytes) -> None:
    if len(start) < 9:
        raise _damaged(file, "is truncated" if start else "is empty")
    if not start.endswith(b"{"):
        if re.match(rb"PK\x03\x04|\x80[\x02-\x05]", start):
            raise CheckpointError(
                f"{file} looks like a torch.save file. "
                f"Convert it: amp-parity convert {file} OUT.safetensors"
            )
        raise CheckpointError(f"{file} is not a safetensors file. Check the path.")
    if (length := int.from_bytes(start[:8], "little")) > _LARGEST_HEADER:
        raise _damaged(file, f"claims a header of {length} bytes, over the limit of 32 MiB")


def _checksum(stream: BinaryIO) -> tuple[int, str]:
    """Where its digits stand, and the CRC-32 of the whole file with zeros in their place."""
    stream.seek(0)
    head = stream.read(8)
    head += stream.read(int.from_bytes(head, "little"))
    field = _CHECKSUM.search(head)
    if field is None:
        return 0, ""
    crc = zlib.crc32(head[: field.start(1)] + _BLANK.encode() + head[field.end(1) :])
    while piece := stream.read(2**20):
        crc = zlib.crc32(piece, crc)
    return field.start(1), f"{crc:08x}"


def _storable(tensors: Mapping[str, torch.Tensor]) -> Iterator[tuple[str, torch.Tensor]]:
    """Copies only what safetensors cannot take as it is, such as the second of two tied weights."""
    storages = set()
    for name, tensor in tensors.items():
        plain = tensor.detach().to_dense().contiguous()
        storage = plain.untyped_storage()
        is_shared = storage.data_ptr() in storages or storage.nbytes() != plain.nbytes
        storages.add(storage.data_ptr())
        yield name, plain.clone() if is_shared else plain


def _remove_abandoned(file: Path) -> None:
    """What a killed process left of its save."""
    for other in file.parent.iterdir():
        if found := re.fullmatch(rf"{re.escape(file.name)}\.(\d{{1,9}})\.partial", other.name):
            with suppress(PermissionError):
                try:
                    os.kill(int(found[1]), 0)
                except ProcessLookupError:
                    shutil.rmtree(other, ignore_errors=True)
                    other.unlink(missing_ok=True)  # Java's is a file


def _damaged(file: Path, cause: str) -> CheckpointError:
    return CheckpointError(f"{file} {cause}. Use an earlier checkpoint, or copy it again.")
