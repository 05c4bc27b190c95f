"""Python's checkpoint files. CheckpointTest.java does the same for Java's."""

import json
import resource
import signal
import sys

import pytest
import safetensors.torch
import torch

import python_ref
from python_ref.checkpoint import Checkpoint, CheckpointError, Progress, load_weights, save_weights
from python_ref.workloads.mlp import Mlp
from tests.support import java_command, run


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


def test_someone_elses_checksum_is_not_taken_for_ours(file):
    model = torch.nn.Linear(1, 1)
    safetensors.torch.save_file(model.state_dict(), file, {"crc32": "deadbeef"})
    load_weights(file, loaded := torch.nn.Linear(1, 1))
    assert loaded.weight == model.weight


def tied():
    model = torch.nn.Sequential(torch.nn.Embedding(3, 2), torch.nn.Linear(2, 3))
    model[1].weight = model[0].weight
    return model


def test_a_tied_weight_that_is_stored_once_loads(file):
    safetensors.torch.save_model(saved := tied(), file)
    load_weights(file, loaded := tied())
    assert torch.equal(loaded[1].weight, saved[0].weight)


def test_an_index_of_shards_loads_in_both_languages(tmp_path):
    saved, loaded = Mlp(32, 32, 0), Mlp(32, 32, 0)
    for name, tensor in saved.state_dict().items():
        safetensors.torch.save_file({name: tensor}, tmp_path / name)
    index = tmp_path / "model.safetensors.index.fp16.json"
    index.write_text(json.dumps({"weight_map": {name: name for name in saved.state_dict()}}))
    load_weights(index, loaded)
    assert torch.equal(loaded.head.weight, saved.head.weight)
    skipped_step = ["mlp", "--steps=1", "--precision=fp16", "--init-scale=1e30", "--checkpoint=out"]
    assert run([*java_command(), *skipped_step, "--weights", index], tmp_path).returncode == 0
    in_java = safetensors.torch.load_file(tmp_path / "out")
    assert torch.equal(in_java["model.head.weight"], saved.head.weight)


LOADS_FROM_THE_HUB = """
import sys, torch, transformers
from transformers.utils import cached_file
from python_ref.checkpoint import load_weights

kind, name = getattr(transformers, sys.argv[1]), sys.argv[2]
theirs = kind.from_pretrained(name)
load_weights(cached_file(name, "model.safetensors"), ours := kind.from_config(theirs.config))
torch.testing.assert_close(ours.state_dict(), theirs.state_dict(), rtol=0, atol=0)
"""


@pytest.mark.long
def test_hugging_faces_files_load(tmp_path, transformers):
    for kind, name in (("CausalLM", "distilgpt2"), ("MaskedLM", "distilbert-base-uncased")):
        command = [sys.executable, "-c", LOADS_FROM_THE_HUB, f"AutoModelFor{kind}"]
        result = run([*command, f"distilbert/{name}"], tmp_path, PYTHONPATH=transformers)
        assert result.returncode == 0, result.stderr
