"""How each kind of subject is started."""

import os
import shlex
import subprocess
import sys
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from parity_tests.harness import java_build
from parity_tests.harness.errors import CouldNotRun
from parity_tests.harness.subject import Launch


def adapter(name: str, *arguments: str) -> list[str]:
    # -P, so that a user's file in the current folder cannot stand in for one of our imports.
    return [sys.executable, "-P", "-m", f"parity_tests.adapters.{name}", *arguments]


def jvm_options(classpath: Sequence[str] = (), device: str = "cpu") -> list[str]:
    """The JVM's library, then its flags."""
    library = "libjvm.dylib" if sys.platform == "darwin" else "libjvm.so"
    cache = java_build.cache_folder()
    natives = "natives" if device == "cpu" else "natives-gpu"  # apart, or JavaCPP cross-links them
    return [
        str(java_build.java_home() / "lib" / "server" / library),
        f"-Djava.class.path={os.pathsep.join([*classpath, *java_build.classpath(device)])}",
        "--enable-native-access=ALL-UNNAMED",
        "-XX:+UseSerialGC",
        "-XX:-UsePerfData",
        "-XX:-CreateCoredumpOnCrash",
        f"-XX:ErrorFile={cache / 'jvm-crash.log'}",
        f"-Dorg.bytedeco.javacpp.cachedir={cache / natives}",
        "-Dorg.bytedeco.javacpp.maxPhysicalBytes=0",  # that limit would count Python's memory too
    ]


def require_gpu() -> None:
    asking = "import sys, torch; sys.exit(not torch.cuda.is_available())"
    if subprocess.run([sys.executable, "-P", "-c", asking], capture_output=True).returncode:
        raise CouldNotRun(
            "--device cuda needs an NVIDIA GPU and a CUDA build of torch, and torch finds none. "
            "Leave the flag out to run on the CPU."
        )


def python_port(module: str) -> Launch:
    return Launch(adapter("python", module), flags=["--python", module])


def java_port(port_class: str, classpath: str | None = None, device: str = "cpu") -> Launch:
    entries = classpath.split(os.pathsep) if classpath else []
    options = jvm_options([jar for entry in entries for jar in _expanded(entry)], device)
    return Launch(
        # A check is over before the optimising compiler would pay for itself.
        adapter("jvm", port_class, *options, "-XX:TieredStopAtLevel=1"),
        flags=["--java", port_class, *(["--classpath", classpath] if classpath else [])],
    )


def command_port(command: str) -> Launch:
    try:
        words = shlex.split(command)
    except ValueError as error:
        raise CouldNotRun(f"Cannot read --command: {error}. Quote it as for a shell.") from None
    if not words:
        raise CouldNotRun("--command is empty. Give the program to run, and its arguments.")
    return Launch(words, flags=["--command", command])


def oracle() -> Launch:
    return replace(python_port("torch.amp"), name="torch", is_ours=True)


def reference() -> Launch:
    return replace(python_port("python_ref"), name="reference", flags=(), is_ours=True)


def bundled_java(device: str = "cpu") -> Launch:
    return replace(
        java_port("ampparity.bridge.BundledPort", device=device),
        name="Java",
        flags=(),
        is_ours=True,
    )


def _expanded(entry: str) -> list[str]:
    """`lib/*` is the java command's doing, so an embedded JVM does not get it for free."""
    if Path(entry).name != "*":
        return [entry]
    return sorted(map(str, Path(entry).parent.glob("*.jar")))
