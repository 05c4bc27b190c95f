"""`train` and `compare` name the first operator that differs between Python and Java."""

import json
from itertools import count

import pytest
import torch
from safetensors.torch import load_file

from parity_tests.processes.natives import wheel_libtorch
from parity_tests.traces.files import TraceComparison
from python_ref import Recorder
from tests.support import ROOT, amp_parity, java_command, run
from tests.train import differing

pytestmark = pytest.mark.long
_LINES = (ROOT / "tests/train/differing.py").read_text().splitlines()
GELU = next(f"differing.py:{n}" for n, text in enumerate(_LINES, 1) if text.endswith("# gelu"))


def train(folder, name, *flags):
    arguments = [f"tests.train.differing:{name}", "--init-scale=8", "--json=run.json", *flags]
    result = amp_parity("train", *arguments, cwd=folder, PYTHONPATH=ROOT)
    assert result.returncode < 2, result.stderr
    return result, json.loads((folder / "run.json").read_text())["sides"]["java"]["divergence"]


@pytest.mark.parametrize(
    ("name", "direction", "flags", "step"),
    [
        ("gelu", "forward", ["--precision=fp16"], 3),
        ("hook", "backward", ["--precision=bf16", "--accumulate=2"], 2),
        ("hook", "backward", ["--precision=fp32", "--ranks=2"], 3),
    ],
)
def test_the_operator_is_in_the_text_the_json_and_the_page(tmp_path, name, direction, flags, step):
    result, found = train(tmp_path, name, "--html=run.html", *flags)
    where = {"name": "aten::gelu", "module": "layers.1 (Layer)", "line": GELU, "run": "java"}
    assert (result.returncode, found["step"]) == (1, step)
    assert found["operator"] == where | {"direction": direction}, found["detail"]
    words = f"in the {direction} pass: aten::gelu in layers.1 (Layer), at {GELU}."
    assert words in result.stdout
    assert words in (tmp_path / "run.html").read_text()


def test_a_run_that_passes_is_not_run_again(tmp_path):
    result, found = train(tmp_path, "plain")
    assert (result.returncode, found, "Running again" in result.stderr) == (0, None, False)


def test_trouble_in_the_second_run_hides_no_difference_and_loses_no_weights(tmp_path):
    result, found = train(tmp_path, "only_once", "--checkpoint=saved")
    assert (result.returncode, found["step"], found["operator"]) == (1, 3, None)
    assert "The second run stopped" in result.stdout
    assert load_file(tmp_path / "saved")["progress.step"] == 5


def test_on_mavens_natives_an_operator_of_the_blas_is_named(tmp_path):
    result, found = train(tmp_path, "plain", "--natives=maven", "--precision=fp32")
    if result.returncode == 0:
        pytest.skip("On this processor, both libraries round alike.")
    assert found["operator"]["name"] == "aten::linear", found["detail"]


def test_compare_holds_the_detail_of_a_java_loop_to_pythons(tmp_path, monkeypatch):
    def against_java(fault):
        monkeypatch.setattr(differing, "_calls", count(1))
        torch.manual_seed(0)
        model, optimizer, _ = differing.plain(fault)
        torch.manual_seed(1)
        with Recorder(tmp_path / "python", model, [optimizer]).detail(3) as recorder:
            for _ in range(4):
                optimizer.zero_grad()
                with torch.autocast("cpu", torch.bfloat16):
                    loss = model(torch.randn(8, 16))
                loss.backward()
                optimizer.step()
                recorder.record(loss)
        return TraceComparison(tmp_path / "python", tmp_path / "java")

    export = ["export", "tests.train.differing:plain", "model", "--precision=bf16"]
    assert amp_parity(*export, cwd=tmp_path, PYTHONPATH=ROOT).returncode == 0
    java = run([*java_command(ROOT / "tests/train/Detailed.java"), wheel_libtorch()], tmp_path)
    assert java.returncode == 0, java.stderr
    monkeypatch.setattr(differing, "IS_A_SIDE", True)
    assert against_java("").exit_status == 0
    for fault, direction in {"gelu": "forward", "hook": "backward"}.items():
        found = against_java(fault).divergence.operator
        assert (found.name, found.line, found.direction) == ("aten::gelu", GELU, direction)
