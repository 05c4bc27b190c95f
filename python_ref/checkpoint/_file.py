"""safetensors files that are written atomically, and checked before they are read."""

import json
import os
import re
import shutil
import threading
import zlib
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any, BinaryIO

import psutil
import safetensors
import safetensors.torch
import torch

_LARGEST_HEADER = 2**25
_WRITER, _BLANK = "amp-parity", "00000000"
_CHECKSUM = re.compile(rb'"crc32":"([0-9a-f]{8})"')


class CheckpointError(Exception):
    """A file cannot be saved or loaded. The message names it and the cause; nothing has changed."""


class Stored:
    """The tensors of a file, or of all its shards. They are mapped, and not copied."""

    def __init__(self, file: Path, handles: Sequence[Any]) -> None:
        self.file = file
        self.metadata: dict[str, str] = (handles[0].metadata() or {}) if len(handles) == 1 else {}
        self._homes = {key: handle for handle in handles for key in list(handle.keys())}
        self.keys = self._homes.keys()

    def __getitem__(self, key: str) -> torch.Tensor:
        tensor: torch.Tensor = self._homes[key].get_tensor(key)
        return tensor


def write(file: Path, tensors: Mapping[str, torch.Tensor], metadata: Mapping[str, str]) -> None:
    """Whatever happens, the path has the old file or the new one."""
    target = Path(os.path.realpath(file))  # a link stays a link
    # A folder, since safetensors may make temporary files of its own beside the one it writes.
    workshop = target.with_name(f"{target.name}.{os.getpid()}.{threading.get_native_id()}.partial")
    partial = workshop / "file"
    try:
        workshop.mkdir(parents=True, exist_ok=True)
        _remove_abandoned(target)
        # The umask has had its say on the folder.
        mode = (target if target.is_file() else workshop).stat().st_mode & 0o666
        workshop.chmod(0o700)
        marks = {**metadata, "writer": _WRITER, "crc32": _BLANK}
        safetensors.torch.save_file(dict(_storable(tensors)), partial, marks)
        with partial.open("r+b") as stream:
            position, checksum = _checksum(stream)
            stream.seek(position)
            stream.write(checksum.encode())
            stream.flush()
            os.fsync(stream.fileno())
        partial.chmod(mode)
        partial.replace(target)
    except (OSError, safetensors.SafetensorError) as error:
        raise CheckpointError(
            f"{file} cannot be written ({error}), and is as it was. "
            "Make room, or choose another path."
        ) from None
    except (KeyError, NotImplementedError) as error:  # a dtype or layout that safetensors lacks
        raise CheckpointError(
            f"{file} was not written, since it cannot hold {error}. Convert those tensors."
        ) from None
    finally:
        shutil.rmtree(workshop, ignore_errors=True)


@contextmanager
def opened(file: Path) -> Iterator[Stored]:
    with ExitStack() as stack:
        try:
            shards = _shards_of(file) if file.name.lower().endswith(".index.json") else [file]
            stored = Stored(file, [_checked(shard, stack) for shard in shards])
        except OSError as error:
            raise CheckpointError(
                f"{error.filename or file} cannot be read ({error.strerror}). Check the path."
            ) from None
        yield stored


def _shards_of(index: Path) -> list[Path]:
    try:
        names = set(json.loads(index.read_bytes())["weight_map"].values())
        return [index.with_name(name) for name in sorted(names)]
    except (ValueError, LookupError, TypeError, AttributeError):
        raise _damaged(index, "is no index of shards that lie beside it") from None


def _checked(file: Path, stack: ExitStack) -> Any:
    with file.open("rb") as stream:
        _check_start(file, stream.read(9))
        handle = stack.enter_context(_open(file))
        marks = handle.metadata() or {}
        # Someone else's key of that name means something else.
        is_ours = marks.get("writer") == _WRITER or marks.get("format", "").startswith(_WRITER)
        if is_ours and _checksum(stream)[1] != marks.get("crc32"):
            raise _damaged(file, "fails its checksum")
    return handle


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
        plain = tensor.detach().to_dense().resolve_conj().contiguous()
        storage = plain.untyped_storage()
        is_shared = storage.data_ptr() in storages or storage.nbytes() != plain.nbytes
        storages.add(storage.data_ptr())
        yield name, plain.clone() if is_shared else plain


def _remove_abandoned(file: Path) -> None:
    """What a killed process left of its save."""
    pattern = rf"{re.escape(file.name)}\.(\d{{1,9}})(\.\d+)?\.partial"
    for other in file.parent.iterdir():
        if (found := re.fullmatch(pattern, other.name)) and not psutil.pid_exists(int(found[1])):
            shutil.rmtree(other, ignore_errors=True)
            with suppress(OSError):
                other.unlink()  # Java's is a file


def _damaged(file: Path, cause: str) -> CheckpointError:
    return CheckpointError(f"{file} {cause}. Use an earlier checkpoint, or copy it again.")
