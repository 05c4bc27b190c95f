"""python -m parity_tests.adapters.python MODULE [FOLDER]"""

from importlib import import_module

from parity_tests.adapters.channel import Channel, run_child
from parity_tests.adapters.python.serving import serve


def main(channel: Channel, module: str, *folders: str) -> None:
    serve(channel, module, lambda: import_module(module), folders)


if __name__ == "__main__":
    run_child(main)
