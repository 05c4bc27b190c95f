"""The file of a trace: a new one, or the one that a resumed run goes on with."""

import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any, TextIO

from python_ref._files.kinds import TRACE
from python_ref._files.output import Output, OutputError

Line = dict[str, Any]


def text_of(line: Line) -> str:
    return json.dumps(line, separators=(",", ":")) + "\n"


def open_trace(file: Path, header: Line, start: Line) -> TextIO:
    """The lines of an earlier trace stay, up to the step at which this run starts."""
    output = Output(file, TRACE)
    with output.draft() as draft:
        stream = draft.open("w", encoding="utf-8", newline="")
        try:
            is_continued = start["step"] > 0 and output.holds_earlier_output()
            stream.write(text_of(header))
            if not (is_continued and _copy_steps(file, stream, start)):
                stream.write(text_of(start))
            stream.flush()
        except BaseException:
            stream.close()
            raise
    return stream  # it stays open as the draft takes the file's place


def _copy_steps(file: Path, stream: TextIO, start: Line) -> bool:
    """Returns whether they reach the start.

    Later steps go, since the run takes them again. So does the repeated last step of a sampled
    trace, which leaves the trace of a run that never stopped.
    """
    last = -1
    for text, line in _steps_in(file):
        if line["step"] > start["step"]:
            break
        if line["step"] == start["step"] and _digests(line) not in ({}, _digests(start)):
            raise OutputError(
                f"{file} has other weights at step {start['step']} than the model has now, so it "
                "is another run's trace. Load the checkpoint first, or choose another path."
            )
        if line["step"] > last:
            stream.write(text)
        last = line["step"]
    return bool(last == start["step"])


def _steps_in(file: Path) -> Iterator[tuple[str, Line]]:
    with file.open(encoding="utf-8-sig", errors="replace") as lines:
        for number, text in enumerate(lines, 1):
            if number == 1 or not text.strip() or not text.endswith("\n"):  # a killed run's last
                continue
            try:
                line = json.loads(text)
                line["step"] = int(line["step"])
            except (ValueError, LookupError, TypeError, RecursionError):
                raise OutputError(
                    f"{file} is damaged in line {number}, and cannot be continued. "
                    "Choose another path."
                ) from None
            yield text, line


def _digests(line: Line) -> dict[str, str]:
    return {name: tensor["digest"] for name, tensor in (line.get("parameters") or {}).items()}
