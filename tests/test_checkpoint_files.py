"""Python's checkpoints and `convert`. CheckpointTest.java does the same for Java's."""

import os
import resource
import signal
from collections import OrderedDict

import pytest
import safetensors.torch
import torch

import python_ref
from python_ref.checkpoint import Checkpoint, CheckpointError, Progress, load_weights, save_weights
from python_ref.checkpoint._convert import convert
from tests.support import amp_parity, java_command, run


class Run:
    def __init__(self, inputs=3, enabled=True):
        self.model = torch.nn.Sequential(torch.nn.Linear(inputs, 2))
        self.optimizer = torch.optim.Adam(self.model.parameters(), 0.1)
        self.scaler = python_ref.GradScaler("cpu", 4.0, enabled=enabled)
        self.checkpoint = Checkpoint(self.model, [self.optimizer], self.scaler)
        self.scaler.scale(self.model(torch.randn(inputs)).sum()).backward()
        self.scaler.step(self.optimizer)
        self.scaler.update()

    def state(self):
        return repr([part.state_dict() for part in (self.model, self.optimizer, self.scaler)])


@pytest.fixture
def file(tmp_path):
    return tmp_path / "rün.safetensors"


def test_the_plain_package_opens_it_and_finds_torchs_five_keys(file):
    saved = Run()
    saved.checkpoint.save(file, Progress(7, 9))
    tensors = safetensors.torch.load_file(file)
    assert {
        key: tensors[f"scaler.{key}"].item() for key in saved.scaler.state_dict()
    } == saved.scaler.state_dict()
    assert list(file.parent.iterdir()) == [file]


def test_all_problems_are_listed_together_and_nothing_changes(file):
    saved, other = Run(enabled=False), Run(5)
    saved.model.spare = other.model.extra = torch.nn.Parameter(torch.ones(1))
    saved.checkpoint.save(file, Progress(labels={"kind": "one"}))
    before = other.state()
    with pytest.raises(CheckpointError) as refusal:
        other.checkpoint.load(file, {"kind": "two"})
    for words in (
        "missing: extra; the scaler",
        "unexpected: spare",
        "0.weight is [2, 3], not [2, 5]",
        "kind is one",
    ):
        assert words in str(refusal.value)
    assert other.state() == before


def test_a_damaged_or_foreign_file_is_named_for_what_it_is(file):
    saved = Run()
    saved.checkpoint.save(file, Progress())
    good = file.read_bytes()
    flips = {
        good[:at] + bytes([good[at] ^ 1]) + good[at + 1 :]: "" for at in range(0, len(good), 7)
    }
    named = {
        b"": "is empty",
        good[:-1]: "truncated",
        b"<html>Not found": "not a safetensors",
        b"\xff" * 8 + b"{": "claims",
        b"PK\3\4 and so on": "amp-parity convert",
    }
    for content, words in (flips | named).items():
        file.write_bytes(content)
        with pytest.raises(CheckpointError, match=f"{file.name}.*{words}"):
            saved.checkpoint.load(file)


def test_tied_and_wrapped_weights_load(file):
    saved, loaded = (torch.nn.Sequential(*[torch.nn.Linear(2, 2)] * 2) for _ in range(2))
    save_weights(file, torch.nn.ModuleDict({"module": torch.nn.ModuleDict({"_orig_mod": saved})}))
    load_weights(file, loaded)
    assert torch.equal(loaded[1].weight, saved[0].weight)


def test_a_full_disk_leaves_the_previous_checkpoint_in_both_languages(file):
    saved = Run()
    saved.checkpoint.save(file, Progress())
    before, limits = file.read_bytes(), resource.getrlimit(resource.RLIMIT_FSIZE)
    train = [*java_command(), "mlp", "--steps=1"]
    assert run(train, file.parent).returncode == 0  # so that its natives are unpacked
    signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
    resource.setrlimit(resource.RLIMIT_FSIZE, (4096, limits[1]))
    try:
        with pytest.raises(CheckpointError, match="is as it was"):
            saved.checkpoint.save(file, Progress(1))
        java = run([train[0], "-XX:-UsePerfData", *train[1:], "--checkpoint", file], file.parent)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert (java.returncode, "is as it was" in java.stderr) == (2, True), java.stderr
    assert (file.read_bytes(), list(file.parent.iterdir())) == (before, [file])


@pytest.mark.parametrize("is_zip", [True, False])
@pytest.mark.parametrize(
    "names",
    [
        ("model", "optimizer", "scaler"),
        ("state_dict", "opt", "amp"),
        ("model_state_dict", "optimizer_state_dict", "scaler_state_dict"),
    ],
)
def test_a_converted_run_resumes(tmp_path, file, names, is_zip):
    saved, resumed = Run(), Run()
    wrapped = OrderedDict(
        (f"module.{key}", value) for key, value in saved.model.state_dict().items()
    )
    parts = dict(
        zip(names, [wrapped, saved.optimizer.state_dict(), saved.scaler.state_dict()], strict=True)
    )
    others = {"epoch": 3, "loss": torch.ones(()), "ema": wrapped}
    torch.save(
        others | parts | {"step": 12}, tmp_path / "in.pth", _use_new_zipfile_serialization=is_zip
    )
    assert convert(tmp_path / "in.pth", file)[1] == list(others)
    assert resumed.checkpoint.load(file).step == 12
    assert resumed.state() == saved.state()


class Payload:
    def __reduce__(self):
        return os.mkdir, ("code was run",)


@pytest.mark.parametrize(
    ("content", "words"),
    [
        ({"model": Payload()}, "needs code to be run"),
        ([1], "holds a list"),
        ({"epoch": 1}, "no state dict"),
        (None, "truncated"),
    ],
)
def test_a_refusal_runs_nothing_and_writes_nothing(tmp_path, monkeypatch, file, content, words):
    monkeypatch.chdir(tmp_path)
    torch.save(content, source := tmp_path / "in.pth")
    if content is None:
        source.write_bytes(source.read_bytes()[:200])
    with pytest.raises(CheckpointError, match=words):
        convert(source, file)
    assert list(tmp_path.iterdir()) == [source]


def test_java_names_convert_and_then_takes_the_converted_weights(tmp_path, file):
    from python_ref.workloads.mlp import Mlp

    torch.save(Mlp(32, 32, 0).state_dict(), tmp_path / "in.pth")
    train = [*java_command(), "mlp", "--steps=1", "--weights"]
    refused = run([*train, "in.pth"], tmp_path)
    assert (refused.returncode, "amp-parity convert in.pth" in refused.stderr) == (2, True)
    assert amp_parity("convert", "in.pth", file, cwd=tmp_path).returncode == 0
    assert run([*train, file], tmp_path).returncode == 0
