"""This child drives an `AmpPort`."""

from parity_tests.processes.channel import Channel
from parity_tests.processes.jvm import java_class


def main(channel: Channel, port_class: str, *options: str) -> None:
    with java_class("ampparity.bridge.Driver", options) as new_driver:
        answer = new_driver(port_class).answer
        channel.serve(lambda request: answer(request.decode()).encode() + b"\n")
