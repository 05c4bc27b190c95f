"""What needs a GPU. Without one these fail: they run only when asked for."""

import json
import shlex
from contextlib import ExitStack, closing
from dataclasses import replace

import pytest
from safetensors.numpy import load_file

from parity_tests.ports.subjects import commands
from parity_tests.ports.subjects.subject import Subject
from parity_tests.processes import launches
from parity_tests.protocol import ops
from parity_tests.test_training import give_java
from parity_tests.train.sides import Sides
from parity_tests.train.training import Training
from python_ref.workloads.settings import PRECISIONS, WORKLOADS, Settings
from tests.support import ROOT, amp_parity

pytestmark = pytest.mark.cuda


@pytest.fixture(scope="module")
def sides():
    launches.require_device("cuda")
    with ExitStack() as stack:
        yield Sides(stack, device="cuda")


@pytest.fixture
def train(sides):
    def train(settings):
        (training := Training(sides, replace(settings, device="cuda"))).run()
        return training

    return train


@pytest.mark.parametrize("device", ["cuda", "cpu"])
def test_our_ports_pass_beside_a_gpu(tmp_path, device):
    launches.require_device("cuda")
    result = amp_parity("check", "--device", device, "--examples", "100", cwd=tmp_path)
    assert result.returncode == 0, result.stdout + result.stderr


def test_a_port_with_the_cpus_rule_fails_on_cuda_only_and_again_in_the_replay(tmp_path):
    (switch := tmp_path / "fault").write_text("")
    around = {"cwd": tmp_path, "PYTHONPATH": ROOT, "PLANTED": switch}
    flags = (
        "--python",
        "tests.ports.planted.switch",
        "-k",
        "float64-beyond",
        "--json",
        "report.json",
    )
    assert amp_parity("check", *flags, "--device", "cuda", **around).returncode == 1
    (fault,) = json.loads((tmp_path / "report.json").read_text())["faults"]
    assert amp_parity(*shlex.split(fault["again"])[1:], **around).returncode == 1
    assert amp_parity("check", *flags, **around).returncode == 0


@pytest.mark.parametrize("port", ["reference", "java"])
def test_a_bfloat16_gradient_is_refused_before_any_is_touched(port):
    launch = commands.bundled_java("cuda") if port == "java" else commands.reference()
    program = [
        ops.NewScaler(4.0),
        ops.AddParameters(["q"], dtype="bfloat16"),
        ops.Backward({"p": [1.0], "q": [1.0]}),
        ops.Step(),
    ]
    with closing(Subject(replace(launch, device="cuda"))) as subject:
        subject.greet()
        last = subject.run([program])[0].observations[-1]
    assert (last.rejected, last.gradients) == (True, {"p": [4.0], "q": [4.0]})
    assert "bfloat16" in last.message


@pytest.mark.parametrize("precision", PRECISIONS)
@pytest.mark.parametrize("workload", WORKLOADS)
def test_200_steps_are_identical(train, workload, precision):
    report = train(Settings(workload, precision)).report
    assert report.verdict.startswith("PARITY"), report.verdict
    assert bool(report.skipped_steps) == (precision == "fp16")
    # The prefetcher's thread holds a few at any moment. A leak would add one or more in each step.
    pointers = [point.pointers for point in report.sides["java"].history[30:]]
    assert min(pointers[-20:]) - min(pointers[:20]) < 50


def test_the_comparison_can_fail(sides, train, monkeypatch):
    give_java(sides, monkeypatch, precision="fp32")
    report = train(Settings("mlp", "bf16", steps=5)).report
    assert report.sides["java"].divergence.step == 1


@pytest.mark.parametrize("fused", [False, True])
@pytest.mark.parametrize("writer", ["reference", "java"])
def test_a_resumed_run_with_dropout_is_the_run_that_never_stopped(train, tmp_path, writer, fused):
    def java_weights(training):
        assert training.report.verdict.startswith("PARITY"), training.report.verdict
        training.save_weights(tmp_path)
        return {k: v.tobytes() for k, v in load_file(tmp_path / "java.safetensors").items()}

    settings = Settings("mlp", steps=40, dropout=0.1, accumulate=2, clip=0.1, fused=fused)
    expected = java_weights(train(settings))
    train(replace(settings, steps=17)).save_checkpoint(tmp_path / "half", writer)
    assert java_weights(train(replace(settings, resume=str(tmp_path / "half")))) == expected
