"""This child runs Java's micro-benchmarks, on the libtorch of torch's wheel."""

from jpype import JClass

from parity_tests.processes.channel import Channel
from parity_tests.processes.jvm import java_class


def main(channel: Channel, libtorch: str, *options: str) -> None:
    with java_class("ampparity.training.Libtorch", [*options, "-Djmh.ignoreLock=true"]) as natives:
        natives.use(JClass("java.io.File")(libtorch).toPath())
        JClass("org.bytedeco.pytorch.global.torch").set_num_threads(1)
        channel.serve_calls(JClass("ampparity.benchmarks.Jmh"))
