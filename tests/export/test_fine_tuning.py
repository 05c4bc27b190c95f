"""The tutorial, by the commands on its page; and faults planted in its Java loop."""

import os
import re
import shutil
import sys
from pathlib import Path

import pytest
from safetensors.numpy import load_file

from parity_tests.processes.natives import wheel_libtorch
from parity_tests.traces.files import TraceComparison
from tests.support import ROOT, edit, java_command, run

pytestmark = pytest.mark.long
EXAMPLE = ROOT / "examples/fine_tuning"
_, *BLOCKS = re.findall(r"```sh\n(.*?)```", (EXAMPLE / "README.md").read_text(), re.S)
EXPORT, PYTHON, MAVEN, GRADLE, COMPARE, LOAD = BLOCKS


def follow(commands, folder, transformers):
    result = run(
        ["bash", "-ec", commands], folder, timeout=3600,
        PYTHONPATH=f"{ROOT}:{transformers}",
        PATH=f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}",
    )  # fmt: skip
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


@pytest.fixture(scope="module")
def followed(tmp_path_factory, transformers):
    """The folder, and what the commands printed from the Java program on."""
    folder = shutil.copytree(EXAMPLE, tmp_path_factory.mktemp("tutorial") / "copy")
    installed = run(["mvn", "--batch-mode", "--quiet", "install", "-DskipTests"], ROOT)
    assert installed.returncode == 0, installed.stdout
    follow(EXPORT + PYTHON, folder, transformers)
    return folder, follow(MAVEN + COMPARE + LOAD, folder, transformers)


def assert_all_went_well(printed):
    losses = [float(loss) for loss in re.findall(r"step \d+  loss ([\d.]+)", printed)]
    assert sum(losses[-4:]) < 0.8 * sum(losses[:4])
    assert re.search(r"^PARITY: java.jsonl with python.jsonl.* [1-9] with a skip", printed, re.M)
    food = [float(chance) for chance in re.findall(r"food ([\d.]+)  weather", printed)]
    in_java, in_python = food[:2], food[2:]
    assert in_java == in_python
    assert in_java[0] > 0.5 > in_java[1]


def test_the_runs_are_identical_and_python_loads_what_java_has_learnt(followed):
    assert_all_went_well(followed[1])


def test_some_batches_are_padded_and_some_are_not(followed):
    masks = [load_file(file)["attention_mask"] for file in followed[0].glob("batch-*")]
    assert {bool(mask.all()) for mask in masks} == {False, True}


@pytest.mark.skipif(not shutil.which("gradle"), reason="There is no Gradle on PATH.")
def test_gradle_does_as_maven_does(followed, transformers, monkeypatch):
    folder, _ = followed
    (folder / "java.jsonl").unlink()
    shutil.rmtree(folder / "trained")
    monkeypatch.setenv("GRADLE_OPTS", f"{os.getenv('GRADLE_OPTS', '')} -Dorg.gradle.daemon=false")
    libtorch = MAVEN.splitlines(keepends=True)[0]
    assert_all_went_well(follow(libtorch + GRADLE + COMPARE + LOAD, folder, transformers))


@pytest.mark.parametrize(
    ("old", "new", "step", "cause"),
    [
        ("scaler.step(optimizer);", "optimizer.step();", 2, "missed a skip"),
        ("manual_seed(1)", "manual_seed(2)", 1, "random generators differ"),
        ('"batch-" + step', '"batch-" + 1', 2, "other batches"),
        ("Options.adamW()", "Options.adam()", 1, "the optimizer differs"),
        ("biases, 1e-4", "biases, 2e-4", 1, "learning rates"),
        ("parameters(), 1.0)", "parameters(), 0.1)", 1, "Compare the clipping"),
    ],
)
def test_a_fault_in_the_java_loop_is_found(followed, old, new, step, cause):
    folder, _ = followed
    source = Path(shutil.copy(EXAMPLE / "src/main/java/FineTune.java", folder))
    edit(source, old, new)
    edit(source, "STEPS = 12", f"STEPS = {step}")
    # A missed skip leaves NaN weights, which would not replace the good ones.
    shutil.rmtree(folder / "trained", ignore_errors=True)
    result = run([*java_command(source), wheel_libtorch()], folder)
    assert result.returncode == 0, result.stderr
    found = TraceComparison(folder / "python.jsonl", folder / "java.jsonl")
    assert (found.exit_status, found.divergence.step) == (1, step), found.text()
    assert cause in found.divergence.cause
