"""What the tests of the test bed share."""

import os
import shlex
import shutil
import subprocess
import sys
import time
from functools import cache
from pathlib import Path

import psutil

from parity_tests.processes import java_build, launches
from tests.java.vector_changes import changes_between

ROOT = Path(__file__).parent.parent
RELEASED = ROOT / "tests/released/2e677df"
TESTKIT_RESOURCES = ROOT / "java/testkit/src/main/resources/ampparity/testkit"
AMP_PARITY = [sys.executable, "-P", "-m", "parity_tests.cli"]


def run(command, cwd, timeout=600, **environment):
    return subprocess.run(
        list(map(str, command)),
        cwd=cwd,
        env={**os.environ, **{name: str(value) for name, value in environment.items()}},
        capture_output=True,
        text=True,
        timeout=timeout,
    )


def amp_parity(*arguments, cwd, **environment):
    return run([*AMP_PARITY, *arguments], cwd, **environment)


def bare_port(*moods):
    return shlex.join([sys.executable, str(ROOT / "tests/ports/bare.py"), *moods])


def copy_of_the_sources(folder):
    """A checkout to plant faults in. Put it on PYTHONPATH."""
    for name in ("python_ref", "parity_tests", "java"):
        shutil.copytree(ROOT / name, folder / name, ignore=shutil.ignore_patterns("target"))
    for name in ("pom.xml", "pyproject.toml"):
        shutil.copy(ROOT / name, folder)
    return folder


def edit(path, old, new):
    text = path.read_text()
    assert text.count(old) == 1, f"{old!r} stands {text.count(old)} times in {path.name}"
    path.write_text(text.replace(old, new))


def processes_marked(mark):
    """Those with this MARK in their environment, which children inherit."""
    everyone = psutil.process_iter(["environ"])
    return [p.pid for p in everyone if (p.info["environ"] or {}).get("MARK") == mark]


def eventually(condition, seconds=60):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, "it never happened"
        time.sleep(0.05)


@cache
def java_command(main="ampparity.workloads.Train", *more_jars):
    (cached,) = (option for option in launches.jvm_options() if "javacpp.cachedir" in option)
    classpath = os.pathsep.join([*java_build.classpath(), *more_jars])
    return ["java", "-XX:TieredStopAtLevel=1", cached, "-cp", classpath, main]


def installed_apart(requirements, tmp_path_factory):
    """A folder with those packages, for PYTHONPATH."""
    folder, uv = tmp_path_factory.mktemp("packages"), Path(sys.executable).with_name("uv")
    install = [uv, "pip", "install", "--compile-bytecode", "--python", sys.executable]
    result = run([*install, "--target", folder, "-r", requirements, "-c", "constraints.txt"], ROOT)
    assert result.returncode == 0, result.stderr
    return folder


def assert_the_vectors_are_current(command, torch, folder):
    """The testkit has the vectors of torch 2.10, and for a later torch only what differs."""
    assert run([*command, "vectors", "new/folder"], folder).returncode == 0
    written = {file.name: file.read_bytes() for file in (folder / "new/folder").iterdir()}
    committed = TESTKIT_RESOURCES / "vectors"
    kept = {file.name: file.read_bytes() for file in committed.iterdir()}
    if torch == "2.10":
        is_current = written == kept
        assert is_current, f"Run: amp-parity vectors {committed.relative_to(ROOT)}"
    else:
        (new := folder / f"torch-{torch}.json").write_text(changes_between(kept, written))
        is_current = new.read_text() == (TESTKIT_RESOURCES / new.name).read_text()
        assert is_current, f"Run: cp {new} {TESTKIT_RESOURCES.relative_to(ROOT)}"
