"""This opens the file of a trace: a new one, or the one that a resumed run goes on with."""

import json
from collections.abc import Iterator
from contextlib import ExitStack
from itertools import islice
from operator import index
from pathlib import Path
from typing import Any, TextIO

from python_ref._files.kinds import TRACE
from python_ref._files.output import Output, OutputError

Line = dict[str, Any]


def text_of(line: Line) -> str:
    return json.dumps(line, separators=(",", ":")) + "\n"


def open_trace(file: Path, header: Line, start: Line) -> tuple[TextIO, Line | None]:
    """The lines of an earlier trace stay, up to the step at which this run starts.

    If that step was not sampled, its line is returned too, for a run that takes no further step.
    """
    output = Output(file, TRACE)
    with ExitStack() as on_failure:
        with output.draft() as draft:
            stream = on_failure.enter_context(draft.open("w", encoding="utf-8", newline=""))
            stream.write(text_of(header))
            is_continued = start["step"] > 0 and output.holds_earlier_output()
            reached = _copy_steps(file, stream, start) if is_continued else []
            if not reached:
                stream.write(text_of(start))
            stream.flush()
        on_failure.pop_all()  # the stream stays open as the draft takes the file's place
    return stream, reached[-1] if reached and not _digests(reached[0]) else None


def _copy_steps(file: Path, stream: TextIO, start: Line) -> list[Line]:
    """Returns the lines of the step at which this run starts.

    Later steps go, since the run takes them again. So does the repeated last step of a sampled
    trace, which leaves the trace of a run that never stopped.
    """
    last, reached = -1, []
    for text, line in _steps_in(file):
        if line["step"] > start["step"]:
            break
        if line["step"] == start["step"]:
            reached.append(line)
        if line["step"] > last:
            stream.write(text)
        last = line["step"]
    if any(_digests(line) not in ({}, _digests(start)) for line in reached):
        raise OutputError(
            f"{file} has other weights at step {start['step']} than the model has now, so it "
            "is another run's trace. Load the checkpoint first, or choose another path."
        )
    return reached


def _steps_in(file: Path) -> Iterator[tuple[str, Line]]:
    with file.open(encoding="utf-8-sig", errors="replace") as lines:
        filled = ((number, text) for number, text in enumerate(lines, 1) if text.strip())
        for number, text in islice(filled, 1, None):
            try:
                line = json.loads(text)
                line["step"] = index(line["step"])
                _digests(line)
            except (ValueError, LookupError, TypeError, AttributeError, RecursionError):
                if not text.endswith("\n"):  # the run was killed as it wrote
                    return
                raise OutputError(
                    f"{file} is damaged in line {number}, and cannot be continued. "
                    "Choose another path."
                ) from None
            yield text.rstrip() + "\n", line


def _digests(line: Line) -> dict[str, str]:
    return {name: tensor["digest"] for name, tensor in (line.get("parameters") or {}).items()}
