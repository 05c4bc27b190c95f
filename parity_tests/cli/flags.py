"""Several commands share these flags."""

from pathlib import Path
from typing import Annotated, Literal

from typer import Option

from parity_tests.errors import CouldNotRun
from parity_tests.ports.subjects.port import Port

Python = Annotated[
    str | None,
    Option(metavar="MODULE", help="A module with a GradScaler, a Schedule or autocast."),
]
Java = Annotated[str | None, Option(metavar="CLASS", help="A class that implements AmpPort.")]
Classpath = Annotated[
    str | None, Option(metavar="PATH", help="Where that class is. Our jars are appended.")
]
Command = Annotated[
    str | None, Option(metavar='"PROGRAM ARGS"', help="A program that speaks the protocol.")
]
Profile = Annotated[
    str | None,
    Option(
        metavar="NAME[,KEY=VALUE...]",
        help="The schedule to hold it to: torch, megatron, deepspeed, keras, jmp or flax.",
    ),
]
Timeout = Annotated[float, Option(min=0.1, metavar="SECONDS", help="How long one answer may take.")]
Junit = Annotated[Path | None, Option(metavar="FILE", help="Write JUnit XML.")]
Json = Annotated[Path | None, Option(metavar="FILE", help="Write the results as JSON.")]
Html = Annotated[Path | None, Option(metavar="FILE", help="Write one self-contained page.")]
Device = Annotated[
    Literal["cpu", "cuda"], Option(case_sensitive=False, help="CUDA is only partly tested.")
]


def port(
    python: str | None, java: str | None, classpath: str | None, command: str | None
) -> Port | None:
    if sum(way is not None for way in (python, java, command)) > 1:
        raise CouldNotRun("One port is checked at a time. Give one of --python, --java, --command.")
    if classpath is not None and java is None:
        raise CouldNotRun("--classpath goes with --java. Name the class too.")
    if python is not None:
        return Port.python(python)
    if java is not None:
        return Port.java(java, classpath)
    return None if command is None else Port.command(command)
