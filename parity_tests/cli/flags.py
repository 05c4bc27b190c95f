"""The flags that several commands share."""

import os
from collections.abc import Sequence
from pathlib import Path
from typing import Annotated

from typer import Option

from parity_tests.harness import launches
from parity_tests.harness.errors import CouldNotRun
from parity_tests.harness.session import Options

Python = Annotated[
    str | None,
    Option(metavar="MODULE", help="A module with a torch-shaped GradScaler or autocast."),
]
Java = Annotated[str | None, Option(metavar="CLASS", help="A class that implements AmpPort.")]
Classpath = Annotated[
    str | None, Option(metavar="PATH", help="Where that class is. Our jars are appended.")
]
Command = Annotated[
    str | None, Option(metavar='"PROGRAM ARGS"', help="A program that speaks the protocol.")
]
Timeout = Annotated[float, Option(min=0.1, metavar="SECONDS", help="How long one answer may take.")]
Json = Annotated[Path | None, Option(metavar="FILE", help="Write the results as JSON.")]
Html = Annotated[Path | None, Option(metavar="FILE", help="Write one self-contained page.")]
Device = Annotated[str, Option(metavar="cpu|cuda", help="CUDA is only partly tested.")]


def one_of(what: str, given: str, valid: Sequence[str]) -> str:
    name = given.strip().lower()
    if name not in valid:
        raise CouldNotRun(f"Unknown {what} {given!r}. Choose from: {', '.join(valid)}.")
    return name


def device(given: str) -> str:
    name = one_of("device", given, ("cpu", "cuda"))
    if name == "cuda":
        launches.require_gpu()
    return name


def subject(
    python: str | None, java: str | None, classpath: str | None, command: str | None, timeout: float
) -> Options:
    if sum(way is not None for way in (python, java, command)) > 1:
        raise CouldNotRun("One port is checked at a time. Give one of --python, --java, --command.")
    if classpath is not None and java is None:
        raise CouldNotRun("--classpath goes with --java. Name the class too.")
    if python is not None and (
        python.endswith(".py") or not python.replace(".", "_").isidentifier()
    ):
        raise CouldNotRun(
            f"--python takes a module's name, such as my_port, and not {python!r}. "
            "Modules are looked for in the current folder and on PYTHONPATH."
        )
    return Options(python, java, classpath, command, timeout=timeout)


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
