"""How each kind of subject is started."""

import math
import os
import shlex
import sys
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import cloudpickle

from parity_tests.errors import CouldNotRun
from parity_tests.protocol.profiles import options_of, text_of_profile
from parity_tests.subjects import family, java_build, natives
from parity_tests.subjects.cache import cache_folder
from parity_tests.subjects.subject import Launch
from python_ref.state.schedules import Profile, Torch

# In the C locale, a JVM cannot name a file with an accent. Python then takes UTF-8.
JAVA_LOCALE = {"LC_ALL": "C.UTF-8"} if sys.flags.utf8_mode else {}


def module(name: str) -> tuple[str, ...]:
    # -P, so that a user's file in the current folder cannot stand in for one of our imports.
    return sys.executable, "-P", "-m", f"parity_tests.{name}"


def adapter(name: str, *arguments: str) -> tuple[str, ...]:
    return *module(f"adapters.{name}"), *arguments


def jvm_options(
    classpath: Sequence[str] = (), device: str = "cpu", *, as_users_have_it: bool = False
) -> list[str]:
    """The JVM's library, then its flags."""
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
    natives.unpack(unpacked, ours, adapter("unpack", jvm, _class_path(ours), *flags))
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


def python_port(name: str) -> Launch:
    return Launch(adapter("python", module_name(name), "."), flags=("--python", name))


def module_name(given: str) -> str:
    if given.endswith(".py") or not given.replace(".", "_").isidentifier():
        raise CouldNotRun(
            f"This takes a module's name, such as my_port, and not {given!r}. "
            "Modules are looked for in the current folder and on PYTHONPATH."
        )
    return given


def java_port(port_class: str, classpath: str | None = None, device: str = "cpu") -> Launch:
    entries = classpath.split(os.pathsep) if classpath else []
    options = jvm_options([jar for entry in entries for jar in _expanded(entry)], device)
    return Launch(
        # A check is over before the optimising compiler would pay for itself.
        adapter("jvm", port_class, *options, "-XX:TieredStopAtLevel=1"),
        flags=("--java", port_class, *(["--classpath", classpath] if classpath else [])),
        # What a thread's cache holds counts as in use, which would blame a leak on the next call.
        environment=(("GLIBC_TUNABLES", "glibc.malloc.tcache_count=0"), *JAVA_LOCALE.items()),
    )


def command_port(command: str) -> Launch:
    try:
        words = shlex.split(command)
    except ValueError as error:
        raise CouldNotRun(f"Cannot read --command: {error}. Quote it as for a shell.") from None
    if not words:
        raise CouldNotRun("--command is empty. Give the program to run, and its arguments.")
    return Launch(tuple(words), flags=("--command", command))


def oracle() -> Launch:
    return Launch(adapter("python", "torch.amp"), "torch", is_ours=True)


def profiled(profile: Profile) -> Launch:
    text = text_of_profile(profile)
    command = adapter("python.profiled", "torch.amp", text)
    return Launch(command, "profile", ("--profile", text), is_ours=True)


def scheduled(schedule: type) -> Launch:
    pickled = cloudpickle.dumps(schedule).hex()
    return Launch(adapter("python.scheduled", pickled, *sys.path), schedule.__name__)


def reference(guards: Torch) -> Launch:
    command = adapter("python.profiled", "python_ref", text_of_profile(guards))
    return Launch(command, "reference", is_ours=True)


def bundled_java(guards: Torch, device: str) -> Launch:
    port = java_port("ampparity.bridge.BundledPort", device=device)
    properties = (
        f"-Dampparity.{key}={value}"
        for key, value in options_of(guards).items()
        if math.isfinite(value)
    )
    return replace(port, command=(*port.command, *properties), name="Java", flags=(), is_ours=True)


def _expanded(entry: str) -> list[str]:
    """`lib/*` is the java command's doing, so an embedded JVM does not get it for free."""
    if Path(entry).name != "*":
        return [entry]
    return sorted(map(str, Path(entry).parent.glob("*.jar")))
