"""Delivers a command's results. Neither a closed pipe nor an old file may mislead."""

import argparse
import errno
import io
import sys
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from itertools import takewhile
from pathlib import Path
from typing import Any

from parity_tests.errors import CouldNotRun
from parity_tests.output import kinds
from parity_tests.output.report import BaseReport
from python_ref._files.output import Output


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


class Reports:
    """These are the files that a command's --json, --html and --junit name."""

    def __init__(self, command: str, **paths: Path | None) -> None:
        of_flag = {
            "json": kinds.JSON_OF[command],
            "html": kinds.page_of(command),
            "junit": kinds.JUNIT,
        }
        self._outputs = {flag: Output(path, of_flag[flag]) for flag, path in paths.items() if path}
        self.outputs = list(self._outputs.values())

    def deliver(self, report: BaseReport, **more: Callable[[], bytes]) -> int:
        """Prints the report, writes it to the files that were named, and returns its status."""
        print(report.text())
        contents = {"json": report.as_json, "html": report.as_page, **more}
        for flag, output in self._outputs.items():
            output.write(contents[flag]())
        return report.exit_status


def require_safe(outputs: Sequence[Output], inputs: Iterable[Path | None] = ()) -> None:
    """Every command calls this before its work starts, with all that it will write."""
    read = list(filter(None, inputs))
    for index, output in enumerate(outputs):
        if output.is_among(read):
            raise CouldNotRun(f"{output.path} is an input, and would be lost. Choose another path.")
        if output.is_among(other.path for other in outputs[:index]):
            raise CouldNotRun(f"{output.path} is named for two outputs. Give each its own path.")
    for output in outputs:
        output.require_writable()


def remove_old_verdicts(arguments: Sequence[str]) -> None:
    """This comes first of all, since even a mistyped flag would leave the last run's PARITY."""
    ours = takewhile(lambda word: word != "--", arguments)
    if "--help" in ours or not arguments or arguments[0] not in kinds.JSON_OF:
        return
    parser = argparse.ArgumentParser(add_help=False, allow_abbrev=False)
    for flag in ("--json", "--junit", "--html"):
        parser.add_argument(flag, nargs="?", type=Path)
    named, others = parser.parse_known_args(arguments[1:])
    inputs = [Path(word) for other in others for word in (other, other.partition("=")[2])]
    for output in Reports(arguments[0], **vars(named)).outputs:
        with suppress(OSError):  # require_safe will say what is wrong
            if output.holds_earlier_output() and not output.is_among(inputs):
                output.require_writable()
                output.write(b"") if output.path.is_symlink() else output.path.unlink()
