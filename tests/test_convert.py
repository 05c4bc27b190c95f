"""`convert` finds a run in what people have saved, and runs no code from it."""

import argparse
import json
from collections import OrderedDict

import pytest
import safetensors.torch
import torch

from python_ref.checkpoint import CheckpointError
from python_ref.checkpoint._convert import convert
from python_ref.workloads.mlp import Mlp
from tests.support import amp_parity, java_command, run
from tests.test_checkpoint_files import Run


@pytest.fixture
def file(tmp_path):
    return tmp_path / "rün.safetensors"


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
        return open, ("code was run", "w")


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
    torch.save(Mlp(32, 32, 0).state_dict(), tmp_path / "in.pth")
    train = [*java_command(), "mlp", "--steps=1", "--weights"]
    refused = run([*train, "in.pth"], tmp_path)
    assert (refused.returncode, "amp-parity convert in.pth" in refused.stderr) == (2, True)
    assert amp_parity("convert", "in.pth", file, cwd=tmp_path).returncode == 0
    assert run([*train, file], tmp_path).returncode == 0


@pytest.mark.parametrize("command", [["convert", "a.pth"], ["train", "mlp", "--checkpoint"]])
def test_a_file_of_the_users_is_not_written_over(tmp_path, command):
    for name in ("a.pth", "b.pth"):
        torch.save(Run().model.state_dict(), tmp_path / name)
    before = (tmp_path / "b.pth").read_bytes()
    result = amp_parity(*command, "b.pth", cwd=tmp_path)
    assert (result.returncode, "would be lost" in result.stderr) == (2, True)
    assert (tmp_path / "b.pth").read_bytes() == before


def test_objects_beside_the_run_are_left_out_and_not_run(tmp_path, monkeypatch, file):
    monkeypatch.chdir(tmp_path)
    others = {"args": argparse.Namespace(rate=0.1), "hook": Payload()}
    torch.save({"model": Run().model.state_dict()} | others, source := tmp_path / "in.pth")
    assert convert(source, file)[1] == list(others)
    assert set(tmp_path.iterdir()) == {source, file}


def test_parts_are_found_at_any_depth(tmp_path, file):
    saved = Run()
    weights = saved.model.state_dict()
    deep = {"optimizer": saved.optimizer.state_dict(), "scaler": saved.scaler.state_dict()}
    content = {"model": {"G": weights, "D": weights}, "loss": torch.ones(()), "a": {"b": deep}}
    torch.save(content, tmp_path / "in.pth")
    assert convert(tmp_path / "in.pth", file)[1] == ["loss"]
    found = {"model.G.0.weight", "model.D.0.bias", "optimizer.0.state.1.exp_avg", "scaler.scale"}
    assert found <= safetensors.torch.load_file(file).keys()


def test_the_folder_of_a_trainer_resumes(tmp_path, file):
    saved, resumed = Run(), Run()
    (folder := tmp_path / "checkpoint-500").mkdir()
    safetensors.torch.save_model(saved.model, folder / "model.safetensors")
    torch.save(saved.optimizer.state_dict(), folder / "optimizer.pt")
    torch.save(saved.scaler.state_dict(), folder / "scaler.pt")
    torch.save(argparse.Namespace(), folder / "training_args.bin")
    (folder / "trainer_state.json").write_text(json.dumps({"global_step": 500}))
    assert convert(folder, file)[1] == ["training_args.bin"]
    assert resumed.checkpoint.load(file).step == 500
    assert resumed.state() == saved.state()


@pytest.mark.filterwarnings("ignore:Detected pickle protocol")
def test_another_pickle_protocol_is_named(tmp_path, file):
    torch.save(Run().model.state_dict(), tmp_path / "in.pth", pickle_protocol=4)
    with pytest.raises(CheckpointError, match="pickle_protocol=4"):
        convert(tmp_path / "in.pth", file)
