"""Traces, as docs/traces.md describes them. They are read line by line."""

import math
from collections.abc import Iterator
from functools import partial
from itertools import groupby
from pathlib import Path
from typing import Annotated

import msgspec

from parity_tests.errors import CouldNotRun
from parity_tests.protocol import wire

FORMAT, VERSIONS = "amp-parity-trace", (1, 2)
_LONGEST_LINE = 2**26


class Header(msgspec.Struct, frozen=True):
    format: str
    version: int
    libtorch: str | None = None
    build: str | None = None
    threads: int | None = None


class Summary(msgspec.Struct, frozen=True, gc=False):
    dtype: str
    shape: tuple[int, ...]
    digest: Annotated[str, msgspec.Meta(min_length=8)]
    sum: float
    norm: float


Tensors = dict[str, Summary]


class Step(msgspec.Struct, frozen=True):
    """The first of a trace is its start. None is not recorded."""

    step: Annotated[int, msgspec.Meta(ge=0)]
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

    @property
    def has_finite_weights(self) -> bool:
        return all(math.isfinite(tensor.norm) for tensor in (self.parameters or {}).values())


read_header: wire.Decoder[Header] = wire.Decoder(Header)
read_step: wire.Decoder[Step] = wire.Decoder(Step)


class Trace:
    def __init__(self, path: Path) -> None:
        self.path, self.is_cut_short = path, False
        self._lines = self._numbered_lines()
        try:
            self.header = read_header(next(self._lines, (0, ""))[1].encode())
        except (msgspec.DecodeError, RecursionError):
            self.header = Header("", 0)
        if self.header.format != FORMAT:
            raise CouldNotRun(f"{path} is not a trace. Give a file that a Recorder has written.")
        if self.header.version not in VERSIONS:
            raise CouldNotRun(f"{path} has version {self.header.version}. Upgrade amp-parity.")

    def __iter__(self) -> Iterator[Step]:
        """A step that comes twice is given as it came last."""
        return ([*lines][-1] for _, lines in groupby(self._steps(), lambda step: step.step))

    def _steps(self) -> Iterator[Step]:
        last = -1
        for number, line in self._lines:
            where = f"{self.path}, line {number}"
            try:
                step = read_step(line.encode())
            except (msgspec.DecodeError, RecursionError) as error:
                if self.is_cut_short:  # its writer was killed
                    return
                raise CouldNotRun(f"{where}: {error}. docs/traces.md has the format.") from None
            if step.step < last:
                raise CouldNotRun(
                    f"{where}: step {step.step} comes after step {last}. Give each run a file."
                )
            self.is_cut_short, last = False, step.step
            yield step

    def _numbered_lines(self) -> Iterator[tuple[int, str]]:
        try:
            with self.path.open(encoding="utf-8-sig", errors="replace") as file:
                for number, line in enumerate(iter(partial(file.readline, _LONGEST_LINE), ""), 1):
                    if len(line) == _LONGEST_LINE:
                        raise CouldNotRun(
                            f"{self.path}, line {number}, is over the limit of 64 MiB."
                        )
                    if line.strip():
                        self.is_cut_short = not line.endswith("\n")
                        yield number, line
        except OSError as error:
            raise CouldNotRun(
                f"Cannot read {self.path}: {error.strerror}. Check the path."
            ) from None
