"""This is the child's side of `loop`. It imports torch once, and forks for each run."""

import base64
import pickle
import signal
from functools import partial
from types import SimpleNamespace

import msgspec

from parity_tests.loop.check import apply_laws
from parity_tests.processes.channel import Channel


def main(channel: Channel) -> None:
    def check(loop: str) -> object:
        progress = partial(channel.report, kind="progress")
        return msgspec.to_builtins(apply_laws(pickle.loads(base64.b64decode(loop)), progress))

    signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job ignores it
    channel.serve_calls(SimpleNamespace(check=check))
