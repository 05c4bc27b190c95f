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
        if any("-gpu.jar" in option for option in options):
            _unpack_gpu_natives()
        yield jpype.JClass(name)
    except jpype.JException as error:
        cause = error
        while cause.getCause():
            cause = cause.getCause()
        sys.exit(f"{error.stacktrace()}{cause.getMessage() or ''}")


def _unpack_gpu_natives() -> None:
    """JavaCPP loads libtorch_cuda before it unpacks these, so a first start would lack CUDA."""
    loader = jpype.JClass("org.bytedeco.javacpp.Loader")
    for library in ("libc10.so", "libtorch_cpu.so"):
        loader.cacheResource(loader, f"/org/bytedeco/pytorch/linux-x86_64-gpu/{library}")


def main(channel: Channel, port_class: str, *options: str) -> None:
    with java_class("ampparity.bridge.Driver", options) as new_driver:
        answer = new_driver(port_class).answer
        channel.serve(lambda request: answer(request.decode()).encode() + b"\n")


if __name__ == "__main__":
    run_child(main)
