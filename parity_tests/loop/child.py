"""This is the child's side of `loop`."""

from functools import partial

import msgspec
import torch._dynamo  # noqa: F401  # every optimizer needs it

from parity_tests.loop.check import apply_laws
from parity_tests.processes.channel import Channel
from parity_tests.processes.user_code import load_function, split_target


def main(channel: Channel, target: str) -> None:
    channel.report(None)
    progress = partial(channel.report, kind="progress")
    progress(f"while {split_target(target)[0]} was imported")
    channel.report(msgspec.to_builtins(apply_laws(load_function(target), target, progress)))
