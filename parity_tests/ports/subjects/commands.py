"""These are the commands that start each kind of subject."""

import math
import os
import shlex
import sys
from dataclasses import replace
from pathlib import Path

import cloudpickle

from parity_tests.errors import CouldNotRun
from parity_tests.ports.subjects.subject import Launch
from parity_tests.processes.launches import JAVA_LOCALE, child, jvm_options
from parity_tests.processes.user_code import module_name
from parity_tests.protocol.profiles import options_of, text_of_profile
from python_ref.state.schedules import Profile, Torch


def python_port(name: str) -> Launch:
    return Launch(
        child("ports.drivers.python.serving", module_name(name), "."), flags=("--python", name)
    )


def java_port(port_class: str, classpath: str | None = None, device: str = "cpu") -> Launch:
    entries = classpath.split(os.pathsep) if classpath else []
    options = jvm_options([jar for entry in entries for jar in _expanded(entry)], device)
    return Launch(
        # A check is over before the optimising compiler would pay for itself.
        child("ports.drivers.java", port_class, *options, "-XX:TieredStopAtLevel=1"),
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
    return Launch(child("ports.drivers.python.serving", "torch.amp"), "torch", is_ours=True)


def profiled(profile: Profile) -> Launch:
    text = text_of_profile(profile)
    command = child("ports.drivers.python.profiled", "torch.amp", text)
    return Launch(command, "profile", ("--profile", text), is_ours=True)


def scheduled(schedule: type) -> Launch:
    pickled = cloudpickle.dumps(schedule).hex()
    return Launch(child("ports.drivers.python.scheduled", pickled, *sys.path), schedule.__name__)


def reference(guards: Torch) -> Launch:
    command = child("ports.drivers.python.profiled", "python_ref", text_of_profile(guards))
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
