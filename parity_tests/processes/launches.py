"""These are the command lines of our child processes."""

import os
import sys
from collections.abc import Sequence

from parity_tests.errors import CouldNotRun
from parity_tests.processes import family, java_build, natives
from parity_tests.processes.cache import cache_folder

# In the C locale, a JVM cannot name a file with an accent. Python then takes UTF-8.
JAVA_LOCALE = {"LC_ALL": "C.UTF-8"} if sys.flags.utf8_mode else {}


def module(name: str, *arguments: str) -> tuple[str, ...]:
    # -P, so that a user's file in the current folder cannot stand in for one of our imports.
    return sys.executable, "-P", "-m", f"parity_tests.{name}", *arguments


def child(name: str, *arguments: str) -> tuple[str, ...]:
    """Returns the command that calls `main(channel, *arguments)` of that module of ours."""
    return module("processes", f"parity_tests.{name}", *arguments)


def jvm_options(
    classpath: Sequence[str] = (), device: str = "cpu", *, as_users_have_it: bool = False
) -> list[str]:
    """Returns the JVM's library, then its flags."""
    library = "libjvm.dylib" if sys.platform == "darwin" else "libjvm.so"
    cache = cache_folder()
    # Apart, or JavaCPP cross-links them.
    unpacked = cache / ("natives" if device == "cpu" else "natives-gpu")
    # JavaCPP's limit on the process's memory would count Python's too.
    tuning = ["-XX:+UseSerialGC", "-Dorg.bytedeco.javacpp.maxPhysicalBytes=0"]
    ours = java_build.classpath(device, java_build.binding_for(classpath))
    jvm = str(java_build.java_home() / "lib" / "server" / library)
    flags = [
        "--enable-native-access=ALL-UNNAMED",
        "-XX:-UsePerfData",
        "-XX:-CreateCoredumpOnCrash",
        f"-XX:ErrorFile={cache / 'jvm-crash.log'}",
        f"-Dorg.bytedeco.javacpp.cachedir={unpacked}",
        *([] if as_users_have_it else tuning),
    ]
    natives.unpack(unpacked, ours, child("processes.unpack", jvm, _class_path(ours), *flags))
    return [jvm, _class_path([*classpath, *ours]), *flags]


def _class_path(entries: Sequence[str]) -> str:
    return f"-Djava.class.path={os.pathsep.join(entries)}"


def require_device(device: str) -> None:
    if device == "cpu":
        return
    asking = "import sys, torch; sys.exit(not torch.cuda.is_available())"
    if family.run([sys.executable, "-P", "-c", asking]).returncode:
        raise CouldNotRun(
            "--device cuda needs an NVIDIA GPU and a CUDA build of torch, and torch finds none. "
            "Leave the flag out to run on the CPU."
        )
