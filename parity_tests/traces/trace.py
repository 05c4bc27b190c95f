"""This is the format of a trace, and its reader."""

import math
import re
from codecs import BOM_UTF8
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Annotated

import msgspec
from msgspec import Meta
from msgspec.structs import astuple

from parity_tests.errors import CouldNotRun
from parity_tests.protocol import wire
from python_ref._files.kinds import TRACE_FORMAT

_VERSIONS = (1, 2)
_LONGEST_LINE = 2**26
# msgspec counts a list's items once it has built them, at up to 16 times the size of their text.
_LONG_LIST = re.compile(rb"\[[^\[\]]{%d}" % 2**20)
UNREADABLE = (msgspec.DecodeError, UnicodeError, RecursionError)
_NO_DETAIL = msgspec.Raw()


class Header(msgspec.Struct, frozen=True):
    format: str
    version: int
    libtorch: str | None = None
    build: str | None = None
    threads: int | None = None


class Summary(msgspec.Struct, frozen=True, gc=False):
    dtype: str
    shape: Annotated[tuple[Annotated[int, Meta(ge=0, le=2**63 - 1)], ...], Meta(max_length=64)]
    digest: Annotated[str, Meta(min_length=8)]
    sum: float
    norm: float


Tensors = dict[str, Summary]


class Line(msgspec.Struct, frozen=True):
    """This is a step, or in the first line the start of the run. None means not recorded."""

    step: Annotated[int, Meta(ge=0)]
    scale: float = 1.0
    losses: list[float] | None = None
    skipped: list[bool] = []
    inputs: Tensors = {}
    tensors: Tensors = {}
    gradients: Tensors | None = None
    parameters: Tensors | None = None
    buffers: Tensors | None = None
    # These only help to name a cause.
    rates: list[float] | None = None
    precision: str | None = None
    random: str | None = None
    detail: msgspec.Raw = _NO_DETAIL  # it is read only to explain, so its damage changes no verdict

    @property
    def is_finite(self) -> bool:
        return all(map(math.isfinite, self.losses or ()))


class RepeatedLine(Line, frozen=True):
    """This is a step that was not sampled, with the tensors that the Recorder found at the end."""


read_header: wire.Decoder[Header] = wire.Decoder(Header)
read_line: wire.Decoder[Line] = wire.Decoder(Line)


class Trace:
    """Its lines end where it is damaged, so that a difference before that place is still seen."""

    def __init__(self, path: Path) -> None:
        self.path, self.is_cut_short = path, False
        self.damage: str | None = None
        self._texts = self._numbered_texts()
        try:
            self.header = read_header(next(self._texts, (0, b""))[1].removeprefix(BOM_UTF8))
        except (*UNREADABLE, MemoryError):
            self.header = Header("", 0)
        if self.header.format != TRACE_FORMAT:
            raise CouldNotRun(f"{path} is not a trace. Give a file that a Recorder has written.")
        if self.header.version not in _VERSIONS:
            raise CouldNotRun(f"{path} has version {self.header.version}. Upgrade amp-parity.")

    def __iter__(self) -> Iterator[Line]:
        held = None  # until the next line shows that it is not repeated
        try:
            for number, text in self._texts:
                where = f"{self.path}, line {number}"
                if _LONG_LIST.search(text):
                    raise CouldNotRun(f"{where}, has a list that is over the limit of 1 MiB.")
                line = read_line(text)
                if held is None or line.step > held.step:
                    yield from filter(None, [held])
                    held = line
                elif _repeats(line, held):
                    held = RepeatedLine(*astuple(line))
                else:
                    order = f"step {line.step} comes after step {held.step}"
                    raise CouldNotRun(f"{where}: {order}. Give each run a file.")
        except UNREADABLE as error:
            if text.endswith(b"\n"):
                self.damage = f"{where}: {error}. docs/formats.md has the format."
            else:
                self.is_cut_short = True  # its writer was killed
        except CouldNotRun as damage:
            self.damage = str(damage)
        except MemoryError:
            self.damage = f"There is too little memory to read {self.path}. Give the process more."
        yield from filter(None, [held])

    def _numbered_texts(self) -> Iterator[tuple[int, bytes]]:
        path = self.path
        try:
            with path.open("rb") as file:
                for number, text in enumerate(iter(partial(file.readline, _LONGEST_LINE), b""), 1):
                    if len(text) == _LONGEST_LINE:
                        raise CouldNotRun(f"{path}, line {number}, is over the limit of 64 MiB.")
                    if text.removeprefix(BOM_UTF8).strip():
                        yield number, text
        except OSError as error:
            raise CouldNotRun(f"Cannot read {path}: {error.strerror}. Check the path.") from None


def _repeats(line: Line, earlier: Line) -> bool:
    """A repeat may only add the model's tensors, or it could cover up a difference."""
    ours, theirs = (
        repr((s.step, s.scale, s.losses, s.skipped, s.inputs, s.tensors)) for s in (line, earlier)
    )
    return ours == theirs and not (earlier.parameters or earlier.gradients or earlier.buffers)
