"""The tutorial, by the commands on its page; and faults planted in its Java loop."""

import os
import re
import shutil
import sys
from pathlib import Path

import pytest

from parity_tests.processes.natives import wheel_libtorch
from parity_tests.traces.files import TraceComparison
from tests.support import ROOT, edit, java_command, run

pytestmark = pytest.mark.long
EXAMPLE = ROOT / "examples/fine_tuning"


@pytest.fixture(scope="module")
def followed(tmp_path_factory, transformers):
    """The folder, and what the commands printed."""
    folder = shutil.copytree(EXAMPLE, tmp_path_factory.mktemp("tutorial") / "copy")
    installed = run(["mvn", "--batch-mode", "--quiet", "install", "-DskipTests"], ROOT)
    assert installed.returncode == 0, installed.stdout
    _, *blocks = re.findall(r"```sh\n(.*?)```", (EXAMPLE / "README.md").read_text(), re.S)
    result = run(
        ["bash", "-ec", "".join(blocks)], folder, timeout=3600,
        PYTHONPATH=transformers,
        PATH=f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}",
    )  # fmt: skip
    assert result.returncode == 0, result.stdout + result.stderr
    return folder, result.stdout


def test_the_loss_falls_and_the_runs_are_identical(followed):
    _, printed = followed
    losses = [float(loss) for loss in re.findall(r"step \d+  loss ([\d.]+)", printed)[-15:]]
    assert max(losses[-3:]) < 0.9 * min(losses[:3])
    assert re.search(r"^PARITY: java.jsonl with python.jsonl.* [1-9] with a skip", printed, re.M)
    assert "food" in printed.splitlines()[-1]


@pytest.mark.parametrize(
    ("old", "new", "step", "cause"),
    [
        ("scaler.step(optimizer);", "optimizer.step();", 1, "missed a skip"),
        ("manual_seed(1)", "manual_seed(2)", 1, "random generators differ"),
        ("step % (", "step / 2 % (", 2, "other batches"),
        ("Options.adamW()", "Options.adam()", 2, "the optimizer differs"),
        ("1e-4", "2e-4", 2, "learning rates"),
        ("parameters(), 1.0)", "parameters(), 0.1)", 2, "Compare the clipping"),
    ],
)
def test_a_fault_in_the_java_loop_is_found(followed, old, new, step, cause):
    folder, _ = followed
    source = Path(shutil.copy(EXAMPLE / "src/main/java/FineTune.java", folder))
    edit(source, old, new)
    edit(source, "STEPS = 15", f"STEPS = {step}")
    # A missed skip leaves NaN weights, which would not replace the good ones.
    (folder / "trained.safetensors").unlink(missing_ok=True)
    result = run([*java_command(source), wheel_libtorch()], folder)
    assert result.returncode == 0, result.stderr
    found = TraceComparison(folder / "python.jsonl", folder / "java.jsonl")
    assert (found.exit_status, found.divergence.step) == (1, step), found.text()
    assert cause in found.divergence.cause
