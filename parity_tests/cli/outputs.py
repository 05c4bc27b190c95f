"""Where a command's results go. Neither a closed pipe nor an old file may mislead."""

import argparse
import errno
import io
import os
import sys
from collections.abc import Sequence
from contextlib import suppress
from itertools import product
from pathlib import Path
from typing import Any

from parity_tests.errors import CouldNotRun


class _Unheard(io.FileIO):
    def write(self, data: Any) -> int:
        try:
            return super().write(data)
        except OSError as error:
            if error.errno not in (errno.EPIPE, errno.EIO):
                raise
            return len(data)


def outlive_the_reader() -> None:
    """After `| head -1`, or a terminal that has gone, the files and the status still count."""
    sys.stdout, sys.stderr = (
        io.TextIOWrapper(
            io.BufferedWriter(_Unheard(stream.fileno(), "w", closefd=False)),
            stream.encoding,
            errors="backslashreplace",
            line_buffering=True,
        )
        for stream in (sys.stdout, sys.stderr)
    )


def remove_old_verdicts(arguments: Sequence[str]) -> None:
    """First of all, since even a mistyped flag would otherwise leave the last run's PARITY."""
    parser = argparse.ArgumentParser(add_help=False, allow_abbrev=False)
    for flag in ("--json", "--junit", "--html"):
        parser.add_argument(flag, nargs="?", type=Path)
    named = vars(parser.parse_known_args(arguments)[0]).values()
    for file in filter(None, named if "--help" not in arguments else ()):
        with suppress(OSError):  # require_writable says so
            if file.is_file() and _is_a_report(file):
                os.truncate(file, 0) if file.is_symlink() else file.unlink()


def _is_a_report(file: Path) -> bool:
    """A file of the user's that was named by mistake is not lost to a run that is refused."""
    with file.open("rb") as opened:
        start = opened.read(1000)
    is_input = b"amp-parity-replay" in start or b"amp-parity-trace" in start
    return b"amp-parity" in start and not is_input and start[:1] in b"{<"


def require_no_loss(*files: Path | None) -> None:
    """For files of tensors. A shell pattern easily puts one of the user's in such a place."""
    for file in filter(None, files):
        if file.is_file() and file.stat().st_size:
            with file.open("rb") as opened:
                if opened.read(9)[8:] != b"{":
                    raise CouldNotRun(
                        f"{file} is no safetensors file, and would be lost. Name a new file."
                    )


def require_apart(inputs: Sequence[Path | None], outputs: Sequence[Path | None]) -> None:
    for read, written in product(filter(None, inputs), filter(None, outputs)):
        if read.exists() and written.exists() and read.samefile(written):
            raise CouldNotRun(f"{written} is an input, and would be lost. Choose another path.")


def require_writable(*files: Path | None) -> None:
    """Before the work starts, and without touching a file that is there. Makes the folders."""
    for file in filter(None, files):
        try:
            file.parent.mkdir(parents=True, exist_ok=True)
            is_new = not os.path.lexists(file)
            file.open("ab").close()
            if is_new:
                file.unlink()
        except OSError as error:
            raise CouldNotRun(
                f"Cannot write {file}: {error.strerror}. Choose another path."
            ) from None
