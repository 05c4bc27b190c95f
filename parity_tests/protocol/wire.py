"""JSON that carries every float exactly: what a JSON number cannot be goes as a string."""

import math
import re
from typing import Any, Generic, TypeVar

import msgspec

T = TypeVar("T")

# Many JSON libraries write negative zero like this, and would have it read as the integer 0.
_INTEGER_MINUS_ZERO = re.compile(rb"(?<=[:,\[\s])-0(?=[,\]}\s])")


def encode(value: object) -> bytes:
    plain = msgspec.json.encode(value)
    if b"null" in plain or b"-0.0" in plain:  # msgspec writes inf and NaN as null
        return msgspec.json.encode(_spelled(msgspec.to_builtins(value)))
    return plain


def line(number: int, message: msgspec.Struct) -> bytes:
    """A request or an answer, with the id that pairs the two."""
    return b'{"id":%d,%s\n' % (number, encode(message)[1:])


class Decoder(Generic[T]):
    def __init__(self, kind: Any) -> None:
        # Lax, so that a float may be any string that reads as one.
        self._decoder = msgspec.json.Decoder(kind, strict=False)

    def __call__(self, text: bytes) -> T:
        if b"-0" in text:
            text = _INTEGER_MINUS_ZERO.sub(b"-0.0", text)
        decoded: T = self._decoder.decode(text)
        return decoded


class _Numbered(msgspec.Struct):
    id: int


_numbered = msgspec.json.Decoder(_Numbered)


def number_of(text: bytes) -> int:
    return _numbered.decode(text).id


def _spelled(value: Any) -> Any:
    if isinstance(value, float):
        plain = math.isfinite(value) and (value != 0 or math.copysign(1, value) > 0)
        return value if plain else repr(value)
    if isinstance(value, dict):
        return {key: _spelled(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_spelled(item) for item in value]
    return value
