"""python -m parity_tests.ports.drivers.python MODULE [FOLDER]"""

from importlib import import_module

from parity_tests.ports.drivers.python.serving import serve
from parity_tests.processes.channel import Channel, run_child


def main(channel: Channel, module: str, *folders: str) -> None:
    serve(channel, module, lambda: import_module(module), folders)


if __name__ == "__main__":
    run_child(main)
