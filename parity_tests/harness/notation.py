"""Ops and values as a person reads them."""

import math
import struct

from msgspec.structs import fields

from parity_tests.harness.bench import FLOAT32_MAX
from parity_tests.protocol import ops

_LONGEST_LIST = 8


def call(op: ops.Op) -> str:
    """As a Python call, without the arguments that are at their defaults."""
    if isinstance(op, ops.Backward) and list(op.gradients) == [ops.PARAMETER]:
        return f"backward(gradients={_value(op.gradients[ops.PARAMETER])})"
    given = ((field, getattr(op, field.name)) for field in fields(op))
    arguments = [
        f"{field.name}={_value(value)}" for field, value in given if value != field.default
    ]
    name = {"new_scaler": "GradScaler", "enter": "enter_autocast", "exit": "exit_autocast"}
    return f"{name.get(op.kind, op.kind)}({', '.join(arguments)})"


def with_bits(text: str) -> str:
    """A float with its bits: those of a float32 if it is one, else those of a double."""
    try:
        value = float(text)
    except ValueError:
        return text
    if text.lstrip("-").isdigit() or math.isnan(value):
        return text
    if abs(value) <= FLOAT32_MAX or math.isinf(value):
        single = struct.pack(">f", value)
        if struct.unpack(">f", single)[0] == value:
            return f"{text} (0x{single.hex()})"
    return f"{text} (0x{struct.pack('>d', value).hex()})"


def _value(value: object) -> str:
    if isinstance(value, dict):
        return "{" + _joined([f"{key}: {_value(item)}" for key, item in value.items()]) + "}"
    if isinstance(value, list | tuple):
        return "[" + _joined([_value(item) for item in value]) + "]"
    return str(value)


def _joined(items: list[str]) -> str:
    if len(items) > _LONGEST_LIST:
        items = [*items[:3], f"... {len(items) - 6} more", *items[-3:]]
    return ", ".join(items)
