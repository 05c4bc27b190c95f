"""Both languages write these kinds of file, and tell them by their format. See FileKind.java."""

import codecs
import json
from pathlib import Path
from typing import Any

from python_ref._files.output import Kind

WRITER = "amp-parity"
CHECKPOINT_FORMAT, MODEL_FORMAT = "amp-parity-checkpoint", "amp-parity-model"
TRACE_FORMAT = "amp-parity-trace"
LARGEST_HEADER = 2**25


def _object_in(text: bytes) -> dict[str, Any]:
    try:
        value = json.loads(text.removeprefix(codecs.BOM_UTF8))
    except (ValueError, RecursionError):
        return {}
    return value if isinstance(value, dict) else {}


def _metadata_of(file: Path) -> dict[str, Any]:
    """Reads only the header of a safetensors file, so that a truncated one is still known."""
    with file.open("rb") as stream:
        length = int.from_bytes(stream.read(8), "little")
        header = _object_in(stream.read(length)) if length <= LARGEST_HEADER else {}
    return metadata if isinstance(metadata := header.get("__metadata__"), dict) else {}


def _holds_our_weights(file: Path) -> bool:
    """Their format is "pt", which Hugging Face requires. Java's plain tensors have a `content`."""
    marks = _metadata_of(file)
    return (marks.get("format"), marks.get("writer"), marks.get("content")) == ("pt", WRITER, None)


def _is_a_trace(file: Path) -> bool:
    with file.open("rb") as stream:
        return _object_in(stream.readline(2**16)).get("format") == TRACE_FORMAT


CHECKPOINT = Kind("a checkpoint", lambda f: _metadata_of(f).get("format") == CHECKPOINT_FORMAT)
MODEL = Kind("an exported model", lambda f: _metadata_of(f).get("format") == MODEL_FORMAT)
WEIGHTS = Kind("a file of weights", _holds_our_weights)
TRACE = Kind("a trace", _is_a_trace)
