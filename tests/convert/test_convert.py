"""`convert` finds a run in what people have saved, and runs no code from it."""

import argparse
import json
from collections import OrderedDict

import pytest
import safetensors.torch
import torch

from python_ref.checkpoint import CheckpointError, load_weights
from python_ref.checkpoint._convert import convert
from python_ref.workloads.mlp import Mlp
from tests.python_ref.test_checkpoint_files import Run
from tests.support import amp_parity, java_command, run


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
    assert convert(tmp_path / "in.pth", file).left_out == list(others)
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


@pytest.mark.long
def test_java_names_convert_and_then_takes_the_converted_weights(tmp_path, file):
    torch.save(Mlp(32, 32, 0).state_dict(), tmp_path / "in.pth")
    train = [*java_command(), "mlp", "--steps=1", "--weights"]
    refused = run([*train, "in.pth"], tmp_path)
    assert (refused.returncode, "amp-parity convert in.pth" in refused.stderr) == (2, True)
    assert amp_parity("convert", "in.pth", file, cwd=tmp_path).returncode == 0
    assert run([*train, file], tmp_path).returncode == 0


def test_objects_beside_the_run_are_left_out_and_not_run(tmp_path, monkeypatch, file):
    monkeypatch.chdir(tmp_path)
    others = {"args": argparse.Namespace(rate=0.1), "hook": Payload()}
    torch.save({"model": Run().model.state_dict()} | others, source := tmp_path / "in.pth")
    assert convert(source, file).left_out == list(others)
    assert set(tmp_path.iterdir()) == {source, file}


def test_parts_are_found_at_any_depth(tmp_path, file):
    saved = Run()
    weights = saved.model.state_dict()
    deep = {"optimizer": saved.optimizer.state_dict(), "scaler": saved.scaler.state_dict()}
    content = {"model": {"G": weights, "D": weights}, "loss": torch.ones(()), "a": {"b": deep}}
    torch.save(content, tmp_path / "in.pth")
    assert convert(tmp_path / "in.pth", file).left_out == ["loss"]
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
    assert convert(folder, file).left_out == ["training_args.bin"]
    assert resumed.checkpoint.load(file).step == 500
    assert resumed.state() == saved.state()


@pytest.mark.parametrize("is_zip", [True, False])
@pytest.mark.parametrize("protocol", [3, 4, 5])
def test_a_later_pickle_protocol_converts_and_runs_no_code(
    tmp_path, monkeypatch, file, protocol, is_zip
):
    monkeypatch.chdir(tmp_path)
    saved, resumed = Run(), Run()
    torch.save(
        parts_of(saved) | {"hook": Payload()},
        source := tmp_path / "in.pth",
        pickle_protocol=protocol,
        _use_new_zipfile_serialization=is_zip,
    )
    assert convert(source, file).left_out == ["hook"]
    resumed.checkpoint.load(file)
    assert resumed.state() == saved.state()
    assert set(tmp_path.iterdir()) == {source, file}


def parts_of(run):
    return {name: getattr(run, name).state_dict() for name in ("model", "optimizer", "scaler")}


def test_a_scaler_in_the_optimizers_dict_is_taken_and_averages_are_asked_about(tmp_path, file):
    """As mmengine saves a run: `state_dict` has the averages."""
    saved, resumed = Run(), Run()
    parts = parts_of(saved)
    content = {
        "state_dict": {name: tensor * 2 for name, tensor in parts["model"].items()},
        "ema_state_dict": {"steps": torch.tensor(3)}
        | {f"module.{name}": tensor for name, tensor in parts["model"].items()},
        "optimizer": parts["optimizer"] | {"loss_scaler": parts["scaler"], "note": "mine"},
    }
    torch.save(content, source := tmp_path / "in.pth")
    with pytest.raises(CheckpointError, match=r"state_dict and ema_state_dict.*--model KEY"):
        convert(source, file)
    with pytest.raises(CheckpointError, match="one of: state_dict, ema_state_dict"):
        convert(source, file, "weights")
    conversion = convert(source, file, "ema_state_dict")
    assert conversion.left_out == ["state_dict", "ema_state_dict.steps", "optimizer.note"]
    assert "optimizer.loss_scaler as scaler" in conversion.taken
    assert "the random state" in conversion.lacking
    resumed.checkpoint.load(file)
    assert resumed.state() == saved.state()


@pytest.mark.parametrize(
    ("counts", "step"),
    [
        ({"config": {"steps": 9000}, "global_step": 3}, 3),
        ({"steps": 9000, "state": {"step": 1}, "global_step": 3}, 3),
        ({"args": {"iter": 9000}, "meta": {"iter": 3}}, 3),
        ({"config": {"steps": 9000}}, 0),
    ],
)
def test_a_limit_is_not_taken_for_the_step(tmp_path, file, counts, step):
    torch.save(counts | parts_of(run := Run()), tmp_path / "in.pth")
    convert(tmp_path / "in.pth", file)
    assert run.checkpoint.load(file).step == step


def test_a_converted_optimizer_of_another_class_is_refused(tmp_path, file):
    run = Run()
    plain = torch.optim.SGD(run.model.parameters())
    torch.save(parts_of(run) | {"optimizer": plain.state_dict()}, tmp_path / "in.pth")
    convert(tmp_path / "in.pth", file)
    with pytest.raises(CheckpointError, match="optimizer 0 was of another kind"):
        run.checkpoint.load(file)


def test_a_lora_folder_and_older_names_get_advice(tmp_path, file):
    (folder := tmp_path / "checkpoint-1").mkdir()
    (folder / "adapter_config.json").write_text("{}")
    adapter = folder / "adapter_model.safetensors"
    safetensors.torch.save_file({"base_model.model.0.lora_A.weight": torch.ones(1)}, adapter)
    with pytest.raises(CheckpointError, match=r"LoRA adapter.*PeftModel\.from_pretrained"):
        convert(folder, file)
    with pytest.raises(CheckpointError, match=r"LoRA adapter.*PeftModel\.from_pretrained"):
        load_weights(adapter, torch.nn.LayerNorm(1))
    safetensors.torch.save_file({"gamma": torch.ones(1), "beta": torch.ones(1)}, file)
    with pytest.raises(CheckpointError, match="older names, which from_pretrained changes"):
        load_weights(file, torch.nn.LayerNorm(1))


def test_the_index_of_a_variant_is_read(tmp_path):
    safetensors.torch.save_file({"weight": torch.full((1,), 3.0)}, tmp_path / "a.safetensors")
    index = tmp_path / "model.safetensors.index.fp16.json"
    index.write_text(json.dumps({"weight_map": {"weight": "a.safetensors"}}))
    load_weights(index, norm := torch.nn.RMSNorm(1))
    assert norm.weight == 3
