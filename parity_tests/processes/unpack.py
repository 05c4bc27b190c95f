"""This child has JavaCPP unpack its natives."""

import jpype

from parity_tests.processes.channel import Channel
from parity_tests.processes.jvm import java_class


def main(channel: Channel, *options: str) -> None:
    with java_class("org.bytedeco.javacpp.Loader", options) as loader:
        platform = loader.getPlatform()
        if any("-gpu.jar" in option for option in options):
            platform += "-gpu"
        # First those that JavaCPP would unpack too late. This also mends one that was cut short.
        for library in map(jpype.JClass("java.lang.System").mapLibraryName, ("c10", "torch_cpu")):
            loader.cacheResource(loader, f"/org/bytedeco/pytorch/{platform}/{library}")
        jpype.JClass("org.bytedeco.pytorch.global.torch")
