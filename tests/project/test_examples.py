import json
import shlex
import shutil
import sys
from pathlib import Path

import pytest

from tests.support import ROOT, amp_parity, edit, run

EXAMPLES = ROOT / "examples"
FLAX = EXAMPLES / "flax_dynamic_scale"
pytestmark = pytest.mark.long


def prepare(*command, cwd):
    result = run(command, cwd)
    assert result.returncode == 0, result.stderr


def check(*arguments, cwd, status, **environment):
    """The JSON report of a check that ends with this exit status, and in which nothing crashed."""
    result = amp_parity("check", *arguments, "--json", "report.json", cwd=cwd, **environment)
    assert result.returncode == status, result.stdout + result.stderr
    report = json.loads((cwd / "report.json").read_text())
    assert {fault["kind"] for fault in report["faults"]} <= {"divergence"}
    return report


def causes(report):
    return {fault["cause"] for fault in report["faults"]}


def cases(report, status):
    return {case["name"] for case in report["cases"] if case["status"] == status}


def test_every_fault_of_the_blog_port_is_found(tmp_path):
    classpath = amp_parity("classpath", cwd=tmp_path).stdout.strip()
    source = EXAMPLES / "blog_port" / "BlogPort.java"
    prepare("javac", "-cp", classpath, "-d", "classes", source, cwd=tmp_path)
    port = ["--java", "BlogPort", "--classpath", "classes"]
    report = check(*port, "--examples", 10, cwd=tmp_path, status=1)
    assert causes(report) >= {
        "added-parameters-are-noticed",
        "bfloat16-is-unscaled-in-float32",
        "cache-flag-is-set-and-restored",
        "cpu-runs-float16",
        "cuda-region-needs-cuda",
        "disabled-passes-everything-through",
        "disabled-region-switches-off",
        "factors-must-be-in-range",
        "float16-gradient-is-rejected",
        "growth-needs-equality",
        "growth-to-infinity-is-refused",
        "inner-region-keeps-the-cache",
        "memory-does-not-grow",
        "nothing-comes-before-scale",
        "scalar-float16-loss-is-promoted",
        "scale-has-no-floor",
        "scale-is-a-float32-once-used",
        "second-step",
        "skipped-gradients-are-kept",
        "sparse-gradient-is-unscaled",
        "step-needs-a-gradient",
        "unsupported-dtype-disables",
        "update-needs-a-check",
    }
    failed = {"factors-multiply-in-double", "repeated-parameter-is-checked-twice"}
    assert failed | {"skip-is-per-optimizer"} <= cases(report, "failed")
    assert {"unscale", "state"} <= set(report["not_offered"])


def test_the_sharded_scaler_differs_from_the_plain_one(tmp_path):
    port = ["--python", "sharded_port"]
    folder = EXAMPLES / "sharded_grad_scaler"
    report = check(*port, "--examples", 10, cwd=tmp_path, status=1, PYTHONPATH=folder)
    assert causes(report) >= {
        "factors-multiply-in-double",
        "float16-gradient-is-rejected",
        "fused-optimizer-is-handed-the-overflow",
        "growth-to-infinity-is-refused",
        "scalar-float16-loss-is-promoted",
        "step-needs-a-gradient",
    }


def test_torchs_fused_adam_really_fails_under_the_sharded_scaler():
    program = (
        "import sharded_port, torch\n"
        "weights, scaler = torch.ones(3, requires_grad=True), sharded_port.GradScaler('cpu')\n"
        "adam = torch.optim.Adam([weights], fused=True)\n"
        "scaler.scale(weights.sum()).backward()\n"
        "scaler.unscale_(adam)\n"
        "scaler.step(adam)\n"
    )
    result = run([sys.executable, "-c", program], EXAMPLES / "sharded_grad_scaler")
    assert "output with shape [] doesn't match the broadcast shape [1]" in result.stderr


@pytest.fixture(scope="module")
def flax_python(tmp_path_factory):
    folder = tmp_path_factory.mktemp("flax")
    uv, python = Path(sys.executable).with_name("uv"), folder / "venv" / "bin" / "python"
    prepare(uv, "venv", "--python", sys.executable, "venv", cwd=folder)
    prepare(uv, "pip", "install", "--python", python, "-r", FLAX / "requirements.txt", cwd=folder)
    return python


def flax_port(python, folder):
    return ["--command", shlex.join([str(python), str(folder / "flax_port.py")])]


def test_flax_differs_from_torch(flax_python, tmp_path):
    report = check(*flax_port(flax_python, FLAX), cwd=tmp_path, status=1)
    assert causes(report) >= {
        "backoff-factor-is-a-double",
        "factors-must-be-in-range",
        "scale-grows-at-the-interval",
        "scale-sinks-to-subnormals",
        "tiny-gradients-are-kept",
        "unscaling-multiplies-by-the-reciprocal",
    }


def test_flax_passes_apart_from_its_known_failures(flax_python, tmp_path):
    known = ["--known-failures", FLAX / "known-failures.txt"]
    report = check(*flax_port(flax_python, FLAX), *known, cwd=tmp_path, status=0)
    assert causes(report) == set()
    assert "search-scaler-1" in cases(report, "known")


def test_known_failures_do_not_hide_a_new_fault(flax_python, tmp_path):
    copy = shutil.copytree(FLAX, tmp_path / "copy", ignore=shutil.ignore_patterns(".*"))
    # The list already excuses a lower floor.
    edit(copy / "flax_port.py", "DynamicScale(**fields)", "DynamicScale(**fields, minimum_scale=1)")
    known = ["--known-failures", copy / "known-failures.txt"]
    report = check(*flax_port(flax_python, copy), *known, cwd=tmp_path, status=1)
    assert "scale-has-no-floor" in cases(report, "failed")


@pytest.mark.downloads
def test_the_rust_scaler_passes(tmp_path):
    copy = tmp_path / "copy"  # cargo writes its lock file beside the manifest
    shutil.copytree(EXAMPLES / "rust_scaler", copy, ignore=shutil.ignore_patterns("target"))
    prepare("cargo", "build", "--target-dir", "target", cwd=copy)
    report = check("--command", "target/debug/rust-scaler", cwd=copy, status=0)
    assert causes(report) == set()
    assert any(name.startswith("search-scaler") for name in cases(report, "passed"))
