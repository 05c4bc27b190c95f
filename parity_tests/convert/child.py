"""This is the child's side of `convert`."""

from pathlib import Path

from parity_tests.errors import CouldNotRun
from parity_tests.processes.channel import Channel
from python_ref.checkpoint import CheckpointError
from python_ref.checkpoint._convert import convert


def main(channel: Channel, source: str, target: str, model: str) -> None:
    try:
        channel.report(convert(Path(source), Path(target), model))
    except CheckpointError as error:
        raise CouldNotRun(str(error)) from None
