"""Our safetensors files are written atomically, and checked before they are read."""

import io
import json
import re
import warnings
import zlib
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any, BinaryIO

import safetensors
import safetensors.torch
import torch
from torch.utils._pytree import keystr, tree_flatten_with_path

from python_ref._files.kinds import LARGEST_HEADER, WRITER
from python_ref._files.output import Output, OutputError
from python_ref.checkpoint import _spoilage

EXTRAS = "__python__"  # all that is no plain tensor, and that only Python can use
_BLANK = "00000000"
_CHECKSUM = re.compile(rb'"crc32":"([0-9a-f]{8})"')
_MOST_NAMED = 12


class CheckpointError(Exception):
    """A file cannot be saved or loaded. The message names it and the cause; nothing has changed."""


class Stored:
    """These are the tensors of a file, or of all its shards. They are mapped, and not copied."""

    def __init__(self, file: Path, handles: Sequence[Any]) -> None:
        self.file = file
        self.metadata: dict[str, str] = (handles[0].metadata() or {}) if len(handles) == 1 else {}
        self._homes = {key: handle for handle in handles for key in list(handle.keys())}
        self.keys = self._homes.keys()

    def __getitem__(self, key: str) -> torch.Tensor:
        tensor: torch.Tensor = self._homes[key].get_tensor(key)
        return tensor


def write(output: Output, tensors: Mapping[str, torch.Tensor], metadata: Mapping[str, str]) -> None:
    """Whatever happens, the path has the old file or the new one."""
    try:
        with output.draft() as draft:
            _keep_a_good_file(output.target, tensors)
            marks = {**metadata, "writer": WRITER, "crc32": _BLANK}
            safetensors.torch.save_file(dict(_storable(tensors)), draft, marks)
            with draft.open("r+b") as stream:
                position, checksum = _checksum(stream)
                stream.seek(position)
                stream.write(checksum.encode())
    except OutputError as error:
        raise CheckpointError(str(error)) from None
    except safetensors.SafetensorError as error:
        raise CheckpointError(str(output.failure(str(error)))) from None
    except (KeyError, NotImplementedError) as error:  # a dtype or layout that safetensors lacks
        raise CheckpointError(
            f"{output.path} was not written, since it cannot hold {error}. Convert those tensors."
        ) from None


def read_extras(stored: torch.Tensor) -> Any:
    return torch.load(io.BytesIO(stored.numpy().tobytes()), "cpu", weights_only=True)


@contextmanager
def opened(file: Path) -> Iterator[Stored]:
    with ExitStack() as stack:
        try:
            stored = Stored(file, [_checked(shard, stack) for shard in shards_of(file)])
        except OSError as error:
            raise CheckpointError(
                f"{error.filename or file} cannot be read ({error.strerror}). Check the path."
            ) from None
        yield stored


def shards_of(index: Path) -> list[Path]:
    """A file that is no index is the only shard."""
    if index.suffix.lower() != ".json":
        return [index]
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
        is_ours = marks.get("writer") == WRITER or marks.get("format", "").startswith(WRITER)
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
    if (length := int.from_bytes(start[:8], "little")) > LARGEST_HEADER:
        raise _damaged(file, f"claims a header of {length} bytes, over the limit of 32 MiB")


def _checksum(stream: BinaryIO) -> tuple[int, str]:
    """Returns where its digits stand, and the CRC-32 of the file with zeros in their place."""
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
        plain = tensor.detach().to_dense().resolve_conj().resolve_neg().contiguous()
        storage = plain.untyped_storage()
        is_shared = storage.data_ptr() in storages or storage.nbytes() != plain.nbytes
        storages.add(storage.data_ptr())
        yield name, plain.clone() if is_shared else plain


def _keep_a_good_file(file: Path, tensors: Mapping[str, torch.Tensor]) -> None:
    named = {**tensors, **(_tensors_in(tensors[EXTRAS]) if EXTRAS in tensors else {})}
    odd = {name: found for name, tensor in named.items() if (found := _spoilage.oddities(tensor))}
    if odd and (spoilt := _spoilt_since(file, odd)):
        raise CheckpointError(
            f"{file} is kept as it was, since the new one would have inf or NaN in "
            f"{', '.join(spoilt[:_MOST_NAMED])}. Resume from the file, or save under another name."
        )
    if with_nan := [name for name in odd if "NaN" in odd[name]]:
        warnings.warn(
            f"{file} is saved with NaN in {', '.join(with_nan[:_MOST_NAMED])}.", stacklevel=5
        )


def _spoilt_since(file: Path, odd: Mapping[str, set[str]]) -> list[str]:
    try:
        with _open(file) as handle:
            old = Stored(file, [handle])
            inner = _tensors_in(old[EXTRAS]) if EXTRAS in old.keys else {}
            return _spoilage.newly_spoilt(
                odd, [*old.keys, *inner], lambda name: inner[name] if name in inner else old[name]
            )
    except (CheckpointError, FileNotFoundError):  # there is no good file to keep
        return []


def _tensors_in(extras: torch.Tensor) -> dict[str, torch.Tensor]:
    return {
        f"{name}{keystr(path)}": leaf
        for name, value in read_extras(extras).items()
        for path, leaf in tree_flatten_with_path(value)[0]
        if torch.is_tensor(leaf)
    }


def _damaged(file: Path, cause: str) -> CheckpointError:
    return CheckpointError(f"{file} {cause}. Use an earlier checkpoint, or copy it again.")
