"""Whatever goes wrong: one clear error, a failing status, and nothing left running."""

import os
import shutil
import signal
import subprocess
import sys
import uuid

import pytest

from tests.support import ROOT, copy_of_the_sources, edit, eventually, processes_marked, run

PYTEST = [sys.executable, "-m", "pytest", "parity_tests", "-p", "no:cacheprovider"]


@pytest.fixture
def mark():
    mark = uuid.uuid4().hex
    yield mark
    eventually(lambda: not processes_marked(mark), seconds=10)


def assert_one_error(result, text):
    output = result.stdout + result.stderr
    assert result.returncode == 2
    assert output.count(text) == 1, output
    assert "Traceback" not in output
    assert "passed" not in output
    assert "skipped" not in output


def test_no_jdk(tmp_path, mark):
    result = run(PYTEST, ROOT, PATH=tmp_path, JAVA_HOME="", MARK=mark)
    assert_one_error(result, "Install JDK 17 or later")


def test_no_maven(tmp_path, mark):
    (tmp_path / "java").symlink_to(shutil.which("java"))
    result = run(PYTEST, ROOT, PATH=tmp_path, XDG_CACHE_HOME=tmp_path, MARK=mark)
    assert_one_error(result, "Install Maven")


def test_edited_java_is_rebuilt_and_a_failed_build_names_the_file(tmp_path, mark):
    source = copy_of_the_sources(tmp_path) / "java/amp/src/main/java/ampparity/amp/Found.java"
    edit(source, "enum Found", "enun Found")
    result = run(PYTEST, tmp_path, PYTHONPATH=tmp_path, MARK=mark)
    assert_one_error(result, "The Java build failed")
    assert str(source) in result.stdout + result.stderr


@pytest.mark.parametrize("ending", [signal.SIGINT, signal.SIGTERM])
def test_an_interrupted_run_fails_and_leaves_no_process(ending, mark):
    with subprocess.Popen(
        [*PYTEST, "-v", "-k", "test_case or test_search"],
        cwd=ROOT,
        env={**os.environ, "MARK": mark},
        stdout=subprocess.PIPE,
        text=True,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    ) as process:
        eventually(lambda: len(processes_marked(mark)) >= 3)
        process.send_signal(ending)
        rest = process.stdout.read()
    assert process.returncode == 2
    assert "PARITY" not in rest
