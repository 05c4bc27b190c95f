"""Whatever goes wrong: one clear error, a failing status, and nothing left running."""

import contextlib
import importlib.util
import os
import re
import shlex
import shutil
import signal
import subprocess
import sys
import uuid
from contextlib import closing, suppress
from pathlib import Path

import psutil
import pytest

from parity_tests.processes.child import Child
from tests.support import (
    AMP_PARITY,
    ROOT,
    copy_of_the_sources,
    edit,
    eventually,
    java_command,
    processes_marked,
    run,
)

PYTEST = [sys.executable, "-m", "pytest", "parity_tests", "-p", "no:cacheprovider"]


@pytest.fixture
def mark():
    mark = uuid.uuid4().hex
    yield mark
    try:
        eventually(lambda: not processes_marked(mark), seconds=10)
    finally:
        for pid in processes_marked(mark):
            os.kill(pid, signal.SIGKILL)


def assert_one_error(result, text):
    output = result.stdout + result.stderr
    assert result.returncode == 2
    assert output.count(text) == 1, output
    assert "Traceback" not in output
    assert "passed" not in output
    assert "skipped" not in output


def is_a_subject(pid):
    with suppress(psutil.Error):
        return "parity_tests.ports.drivers" in " ".join(psutil.Process(pid).cmdline())
    return False


def test_no_jdk(tmp_path, mark):
    result = run(PYTEST, ROOT, PATH=tmp_path, JAVA_HOME="", MARK=mark)
    assert_one_error(result, "Install JDK 17 or later")


@pytest.mark.long
def test_no_maven(tmp_path, mark):
    (tmp_path / "java").symlink_to(shutil.which("java"))
    result = run(PYTEST, ROOT, PATH=tmp_path, XDG_CACHE_HOME=tmp_path, MARK=mark)
    assert_one_error(result, "Install Maven")


@pytest.mark.long
def test_edited_java_is_rebuilt_and_a_failed_build_names_the_file(tmp_path, mark):
    source = copy_of_the_sources(tmp_path) / "java/amp/src/main/java/ampparity/amp/Found.java"
    edit(source, "enum Found", "enun Found")
    result = run(PYTEST, tmp_path, PYTHONPATH=tmp_path, MARK=mark)
    assert_one_error(result, "The Java build failed")
    assert str(source) in result.stdout + result.stderr


@pytest.mark.parametrize(
    "ending", [pytest.param(signal.SIGINT, marks=pytest.mark.long), signal.SIGTERM]
)
def test_an_interrupted_run_fails_and_leaves_no_process(ending, mark):
    with subprocess.Popen(
        [*PYTEST, "-v", "-k", "test_case or test_search"],
        cwd=ROOT,
        env={**os.environ, "MARK": mark},
        stdout=subprocess.PIPE,
        text=True,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    ) as process:
        eventually(lambda: sum(map(is_a_subject, processes_marked(mark))) >= 2)
        process.send_signal(ending)
        rest = process.stdout.read()
    assert process.returncode == 2
    assert "PARITY" not in rest


# It never reads its input, and has children in its group, in another, and in another session.
HANGING = """import subprocess
for apart in ({}, {"process_group": 0}, {"start_new_session": True}):
    subprocess.Popen(["sleep", "600"], **apart)
subprocess.run(["sleep", "601"])
"""


def is_the_last_child(pid):
    with contextlib.suppress(psutil.Error):
        return psutil.Process(pid).cmdline() == ["sleep", "601"]


@pytest.fixture
def hanging(tmp_path):
    (file := tmp_path / "hanging.py").write_text(HANGING)
    return shlex.join([sys.executable, str(file)])


@pytest.mark.parametrize(
    "arguments",
    [
        ["check", "--command", "mvn"],
        ["classpath"],
        pytest.param(["loop", "hanging:train"], marks=pytest.mark.long),
        pytest.param(["export", "hanging:build", "model.safetensors"], marks=pytest.mark.long),
    ],
    ids=["port", "maven", "loop", "export"],
)
def test_what_hangs_ends_with_its_children_when_we_get_sigkill(arguments, hanging, tmp_path, mark):
    (tmp_path / "mvn").write_text(f"#!/bin/sh\nexec {hanging}")
    (tmp_path / "mvn").chmod(0o755)
    path = f"{tmp_path}{os.pathsep}{os.environ['PATH']}"
    environment = {**os.environ, "MARK": mark, "PATH": path, "XDG_CACHE_HOME": str(tmp_path)}
    with subprocess.Popen(
        [*AMP_PARITY, *arguments], cwd=tmp_path, env=environment, process_group=0
    ) as runner:
        eventually(lambda: any(map(is_the_last_child, processes_marked(mark))) or runner.poll())
        assert len(processes_marked(mark)) >= 5
        os.killpg(runner.pid, signal.SIGKILL)  # the whole group, as a CI system does
    eventually(lambda: not processes_marked(mark), seconds=10)


def test_children_outside_its_group_end_with_a_child_that_we_close(hanging, tmp_path, mark):
    with closing(Child(shlex.split(hanging), {"MARK": mark})):
        eventually(lambda: any(map(is_the_last_child, processes_marked(mark))))
        assert len(processes_marked(mark)) == 5
    eventually(lambda: not processes_marked(mark), seconds=10)


def test_a_libtorch_without_its_cuda_libraries_is_refused_with_the_one_that_it_lacks(tmp_path):
    wheel = Path(importlib.util.find_spec("torch").origin).with_name("lib")
    if not (wheel / "libtorch_cuda.so").exists():
        pytest.skip("This torch needs no CUDA libraries.")
    alone = shutil.copytree(wheel, tmp_path / "torch/lib", copy_function=os.symlink)
    (alone / "libtorch.so").unlink()  # Java would follow this link back to the wheel
    shutil.copy(wheel / "libtorch.so", alone)
    (tmp_path / "Use.java").write_text(
        """class Use { public static void main(String[] args) {
          ampparity.training.Libtorch.use(java.nio.file.Path.of("torch/lib"));
          org.bytedeco.pytorch.global.torch.ones(1); } }"""
    )
    *java, main = java_command("Use.java")
    result = run([*java, f"-Dorg.bytedeco.javacpp.cachedir={tmp_path}/cache", main], tmp_path)
    assert re.search(r"Cannot load .*libcupti.*folder nvidia", result.stderr), result.stderr


@pytest.mark.long
def test_a_library_that_a_killed_first_run_left_half_unpacked_is_mended(tmp_path):
    check = [*AMP_PARITY, "check", "--level", "core", "--examples", "1"]
    assert run(check, tmp_path, XDG_CACHE_HOME=tmp_path).returncode == 0
    natives = tmp_path / "amp-parity/natives"
    for sign in natives.glob("unpacked-*"):
        sign.unlink()
    (library,) = natives.glob("pytorch-*/**/libtorch_cpu.*")
    os.truncate(library, library.stat().st_size // 2)
    result = run(check, tmp_path, XDG_CACHE_HOME=tmp_path)
    assert result.returncode == 0, result.stdout + result.stderr
