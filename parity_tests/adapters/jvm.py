"""python -m parity_tests.adapters.jvm PORT_CLASS JVM_OPTION ...: drives an `AmpPort`."""

import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import jpype

from parity_tests.adapters.channel import Channel, run_child


@contextmanager
def java_class(name: str, options: Sequence[str]) -> Iterator[Any]:
    """The class, in a new JVM. The first option is the JVM's library."""
    jpype.startJVM(*options, convertStrings=True, interrupt=False)
    try:
        yield jpype.JClass(name)
    except jpype.JException as error:
        cause = error
        while cause.getCause():
            cause = cause.getCause()
        sys.exit(f"{error.stacktrace()}{cause.getMessage() or ''}")


def main(channel: Channel, port_class: str, *options: str) -> None:
    with java_class("ampparity.bridge.Driver", options) as new_driver:
        answer = new_driver(port_class).answer
        channel.serve(lambda request: answer(request.decode()).encode() + b"\n")


if __name__ == "__main__":
    run_child(main)
