"""`amp-parity train` and the Java command as a user runs them, and the pages that they write."""

import importlib.metadata
import json
import math
import os
import re
import shlex
import shutil
import sys
from pathlib import Path
from unittest.mock import Mock

import pytest
import torch
from safetensors.numpy import load_file
from safetensors.torch import save_file

from parity_tests.cli.train import train
from parity_tests.errors import CouldNotRun
from parity_tests.processes.natives import wheel_libtorch
from parity_tests.traces.history import extend
from parity_tests.traces.trace import Line
from parity_tests.train.sides import require_wheel
from python_ref.checkpoint import save_weights
from python_ref.workloads.settings import Settings
from tests.support import ROOT, amp_parity, java_command, run


def rendered(page):
    """The page's DOM, once headless Chromium has loaded it."""
    chromium = (
        shutil.which("chromium")
        or shutil.which("chromium-browser")
        or shutil.which("google-chrome")
    )
    assert chromium, "Install Chromium, for example with: apt-get install chromium"
    flags = [
        "--headless", "--disable-gpu", "--no-first-run", "--disable-background-networking",
        "--disable-component-update", "--disable-sync", f"--user-data-dir={page.parent / 'user'}",
    ]  # fmt: skip
    if os.geteuid() == 0:
        flags.append("--no-sandbox")
    return run([chromium, *flags, "--dump-dom", page.as_uri()], page.parent).stdout


def weights(file):
    return {name: tensor.tobytes() for name, tensor in load_file(file).items()}


@pytest.mark.long
def test_train_saves_reports_draws_and_hands_over_to_the_java_command(tmp_path):
    common = ["Optimizers", "--precision", "FP16", "--init-scale", "1048576"]
    files = ["--save", "new/földer", "--json", "run.json", "--html", "run.html"]
    first_part = [*java_command(), *common, "--libtorch", wheel_libtorch(), "--threads=1"]
    stopped = run([*first_part, "--steps=2", "--checkpoint", "java"], tmp_path)
    assert re.search(
        r"step 2  loss .*  scale 262144.0  skips 2  skipped\n.* ms per step, peak memory \d+ MiB",
        stopped.stdout,
    ), stopped
    second_part = ["train", *common, "--steps=30", "--resume=java", "--checkpoint=python"]
    result = amp_parity(*second_part, *files, "--growth-factor=8", cwd=tmp_path, LC_ALL="C")
    assert result.returncode == 0, result.stderr
    assert result.stdout.splitlines()[-1].startswith("PARITY: reference and java with torch")

    saved = [
        weights(tmp_path / f"new/földer/{side}.safetensors")
        for side in ("torch", "reference", "java")
    ]
    assert saved[0] == saved[1] == saved[2]
    assert "adam.hidden.weight" in saved[0]
    report = json.loads((tmp_path / "run.json").read_text())
    assert report["skipped_steps"][0] == 3
    assert "The scaler is the checkpoint's: a scale of 262144, factors of 2 " in result.stderr
    assert (report["settings"]["init_scale"], report["settings"]["growth_factor"]) == (262144, 2)
    page = rendered(tmp_path / "run.html")
    assert re.search(r"<body>\s*<h1[^>]*><b>PARITY", page)
    assert page.count("<img ") == page.count('src="data:image/svg+xml') == 7

    for start, file in ((["--resume=python"], "resumed"), ([], "whole")):
        assert (
            run([*first_part, *start, "--steps=40", "--checkpoint", file], tmp_path).returncode == 0
        )
    assert weights(tmp_path / "resumed") == weights(tmp_path / "whole")


@pytest.mark.long  # it needs a browser
def test_a_subjects_text_stays_text_in_the_page(tmp_path):
    port = shlex.join([sys.executable, str(ROOT / "tests/ports/bare.py"), "floors"])
    assert (
        amp_parity(
            "check", "--command", port, "-k", "floor", "--html", "check.html", cwd=tmp_path
        ).returncode
        == 1
    )
    page = rendered(tmp_path / "check.html")
    assert "<h2>&lt;b&gt;bare&lt;/b&gt; differs from torch" in page
    assert "<b>bare" not in page
    assert re.search(r'<li><a href="#cause-1">Wrong scale at update\(\)', page)
    assert "<li>backward(gradients=[inf])</li>" in page


@pytest.mark.long
def test_on_mavens_natives_only_an_identical_run_passes(tmp_path):
    arguments = ["transformer", "--natives=maven", "--steps=10", "--json=run.json"]
    result = amp_parity("train", *arguments, cwd=tmp_path)
    java = json.loads((tmp_path / "run.json").read_text())["sides"]["java"]
    assert result.returncode == (1 if java["divergence"] else 0)
    assert f"final weights are within {java['drift']:.3g}" in result.stdout.splitlines()[-1]


@pytest.mark.long
def test_a_scaler_that_gives_up_ends_train_without_a_verdict(tmp_path):
    arguments = ["mlp", "--init-scale=1e30", "--backoff-factor=1e-40", "--checkpoint=saved"]
    result = amp_parity("train", *arguments, cwd=tmp_path)
    assert (result.returncode, result.stdout) == (2, "")
    assert re.search(r"(?s)The run stopped in step 1\..*The scale was about to", result.stderr)
    assert not (tmp_path / "saved").exists()


@pytest.mark.parametrize(
    ("given", "words"),
    [
        ({"checkpoint": "pretrained"}, "pretrained is not a checkpoint"),
        ({"checkpoint": "d/java.safetensors"}, "java.safetensors is not a checkpoint"),
        ({"weights": "d/java.safetensors", "save": "d"}, "java.safetensors is an input"),
        ({"weights": "pretrained", "checkpoint": "pretrained"}, "pretrained is an input"),
        ({"resume": "pretrained", "json": "pretrained"}, "pretrained is an input"),
        ({"save": "d", "checkpoint": "d/torch.safetensors"}, "named for two outputs"),
    ],
)
def test_train_loses_no_weights(tmp_path, monkeypatch, given, words):
    monkeypatch.setattr("parity_tests.cli.train.Sides", Mock(side_effect=AssertionError))
    save_weights(tmp_path / "d/java.safetensors", model := torch.nn.Linear(1, 1))
    save_file(model.state_dict(), tmp_path / "pretrained", {"format": "pt"})
    before = {file: file.read_bytes() for file in tmp_path.rglob("*") if file.is_file()}
    with pytest.raises((CouldNotRun, OSError), match=words):
        train("mlp", **{flag: tmp_path / name for flag, name in given.items()})
    assert {file: file.read_bytes() for file in tmp_path.rglob("*") if file.is_file()} == before


@pytest.mark.parametrize(
    ("given", "words"),
    [
        ({"workload": "resnet"}, "one of mlp, transformer"),
        ({"workload": "mine:build", "fused": True}, "are for our workloads"),
        ({"workload": "mine:build", "device": "cuda"}, "for the CPU only"),
        ({"growth_factor": 1.0}, "--growth-factor must be above 1"),
        ({"backoff_factor": math.nan}, "--backoff-factor below 1"),
        ({"init_scale": 1e39}, "--init-scale must be a float32"),
        ({"clip": 0.0}, "--clip must be above 0"),
        ({"save": Path("/dev/null/folder")}, "choose another path"),
    ],
)
def test_bad_input_is_refused_before_training(monkeypatch, given, words):
    monkeypatch.setattr("parity_tests.cli.train.Sides", Mock(side_effect=AssertionError))
    with pytest.raises((CouldNotRun, OSError), match=words):
        train(**{"workload": "mlp"} | given)


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (["mlp", "--precision=fp8"], "bf16"),
        (["mlp", "--checkpoint=/dev/null/file"], "choose another path"),
        pytest.param(["resnet"], "transformer", marks=pytest.mark.long),
        pytest.param(["mlp", "--device=tpu"], "cuda", marks=pytest.mark.long),
    ],
)
def test_the_java_command_refuses_bad_input_before_training(tmp_path, arguments, words):
    java = run([*java_command(), *arguments], tmp_path)
    assert (java.returncode, java.stdout) == (2, "")
    assert words in java.stderr.lower()


def test_the_java_command_has_the_defaults_of_train(tmp_path):
    """It must run with no Python, so it has to repeat them."""
    usage = run([*java_command(), "--help"], tmp_path).stdout
    flags = {text.partition("=")[0]: text for text in re.split(r"\n +--", usage)}
    for name in (
        "size", "seed", "accumulate", "init_scale", "growth_factor", "backoff_factor",
        "growth_interval", "timeout",
    ):  # fmt: skip
        default = flags[name.replace("_", "-")].partition("Default:")[2].split()[0]
        assert default.lower() == str(getattr(Settings, name))


@pytest.mark.long
def test_the_java_command_trains_what_is_far_larger_than_its_heap(tmp_path):
    java, *rest = java_command()
    result = run(
        [java, "-Xmx128m", *rest, "mlp", "--size=full", "--precision=fp32", "--steps=2"], tmp_path
    )
    assert result.returncode == 0, result.stderr


def test_another_libtorch_is_refused(monkeypatch):
    with pytest.raises(CouldNotRun, match="another libtorch"):
        require_wheel(
            {"build": "same", "libraries": ["/elsewhere/libtorch_cpu.so"]}, {"build": "same"}
        )
    monkeypatch.setattr(importlib.metadata, "version", lambda name: "2.16.0")
    with pytest.raises(CouldNotRun, match=r"`pip install \. torch==2\.13\.0`.*--natives maven"):
        wheel_libtorch()


def test_the_history_of_a_long_run_stays_short():
    history = []
    for step in range(1, 100_002):
        extend(history, step - 1, Line(step, losses=[0.0], skipped=[step == 7]), None)
    assert 500 <= len(history) <= 1001
    assert history[-1].step == 100_001
    assert [point.has_skip for point in history[:2]] == [True, False]
