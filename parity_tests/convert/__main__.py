"""python -m parity_tests.convert.__main__ IN OUT MODEL_KEY"""

from pathlib import Path

from parity_tests.processes.channel import Channel, Refusal, run_child
from python_ref.checkpoint import CheckpointError
from python_ref.checkpoint._convert import convert


def main(channel: Channel, source: str, target: str, model: str) -> None:
    try:
        channel.report(convert(Path(source), Path(target), model))
    except CheckpointError as error:
        raise Refusal(str(error)) from None


if __name__ == "__main__":
    run_child(main)
