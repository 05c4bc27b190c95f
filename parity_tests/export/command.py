"""This is the runner's side of `export`. `train` uses the same child for a user's model."""

from contextlib import ExitStack
from pathlib import Path

from parity_tests.processes import launches
from parity_tests.processes.job import Job, start_job
from parity_tests.processes.user_code import split_target

PATIENCE = 6 * 3600  # a large model in a precision that the processor lacks


def start_source(stack: ExitStack) -> Job:
    """Starts the child whose methods are those of `child.Source`."""
    return stack.enter_context(start_job("Your function", launches.child("export.child")))


def load(source: Job, target: str, seed: int, threads: int = 1) -> None:
    split_target(target)
    source.call("start", target, seed, threads, patience=PATIENCE)


def export_loaded(source: Job, file: Path, precision: str) -> list[str]:
    """Returns the notes on the exported model."""
    notes: list[str] = source.call("export", str(file), precision, patience=PATIENCE)
    return notes
