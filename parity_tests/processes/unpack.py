"""python -m parity_tests.processes.unpack JVM_OPTION ...: has JavaCPP unpack its natives."""

import sys

import jpype

from parity_tests.processes.jvm import java_class


def main(*options: str) -> None:
    with java_class("org.bytedeco.javacpp.Loader", options) as loader:
        platform = f"{loader.getPlatform()}{'-gpu' * any('-gpu.jar' in o for o in options)}"
        # First those that JavaCPP would unpack too late. This also mends one that was cut short.
        for library in map(jpype.JClass("java.lang.System").mapLibraryName, ("c10", "torch_cpu")):
            loader.cacheResource(loader, f"/org/bytedeco/pytorch/{platform}/{library}")
        jpype.JClass("org.bytedeco.pytorch.global.torch")


if __name__ == "__main__":
    main(*sys.argv[1:])
