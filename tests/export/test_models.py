"""Users' models train in Java with eager torch's bits, or are refused with the cause."""

import os
import shutil
from contextlib import ExitStack
from pathlib import Path
from unittest import mock

import pytest
import safetensors.torch
import torch

from parity_tests.cli.export import export as export_command
from parity_tests.errors import CouldNotRun
from parity_tests.export import function, optimizers, sample
from parity_tests.export.command import start_source
from parity_tests.export.model_file import export
from parity_tests.train.sides import Sides
from parity_tests.train.training import Training
from parity_tests.train.user_model import UserModel
from python_ref._files.output import OutputError
from python_ref.checkpoint import CheckpointError, save_weights
from python_ref.workloads.settings import PRECISIONS, Settings
from tests.export.models.small import Regression
from tests.support import ROOT, amp_parity


def exported(name, file):
    own = function.load(f"tests.export.models.small:{name}", seed=0)
    optimizers.describe(own)
    return export(own.model, [function.tensors_of(batch) for batch in own.batches], "bf16", file)


@pytest.mark.parametrize(
    ("name", "words"),
    [
        ("branch_on_a_value", r"body\.1 \(Calling, at .*small\.py.*cannot be exported"),
        ("python_randomness", r"from aten\.mul\.Tensor in body\.1 \(Calling\)"),
        ("python_counter", r"from aten\.mul\.Tensor in body\.1 \(Calling\)"),
        ("custom_backward", r"gradient of body\.0\.bias differs.*function Reversal"),
        ("hook_on_an_activation", r"gradient of body\.0\.bias differs.*gradient hooks"),
        ("hook_on_a_parameter", r"gradient of body\.0\.weight differs.*gradient hooks"),
        ("custom_operator", r"mine\.double\.default in body\.1 \(Calling\)"),
        ("adagrad", "Java has no optimizer Adagrad"),
        ("maximizing", "Adam has no maximize"),
        ("batches_of_dicts", r"holds \(dict\).*tuple of tensors"),
        ("only_a_model", r"returned a Linear.*\(model, optimizer, batches\)"),
        ("missing", "has no function named missing"),
    ],
)
def test_what_java_would_not_match_is_refused_by_name(name, words, tmp_path):
    with pytest.raises(CouldNotRun, match=words):
        exported(name, tmp_path / "model")
    assert list(tmp_path.iterdir()) == []


def test_export_leaves_the_model_as_it_was(tmp_path):
    model, _, batches, _ = sample.build()
    model.layer.eval()

    def facts():
        tensors = {name: tensor.tolist() for name, tensor in model.state_dict().items()}
        modes, gradients = (
            [m.training for m in model.modules()],
            [p.grad for p in model.parameters()],
        )
        return tensors, modes, gradients, torch.get_rng_state().tolist()

    before = facts()
    notes = export(model, [list(batches[0])], "fp32", tmp_path / "model")
    assert facts() == before
    assert "modules are in evaluation mode" in notes[-1]


@pytest.mark.parametrize(
    "write",
    [
        lambda file, model: file.write_text('Notes on "format":"amp-parity-model"'),
        lambda file, model: safetensors.torch.save_file(model.state_dict(), file, {"format": "pt"}),
        save_weights,
    ],
    ids=["notes", "pretrained", "our weights"],
)
def test_export_refuses_another_file_before_it_calls_the_function(write, tmp_path):
    write(file := tmp_path / "file", torch.nn.Linear(1, 1))
    before = file.read_bytes()
    with pytest.raises(OutputError, match="is not an exported model"):
        export_command("no_such_module:build", file)
    assert (file.read_bytes(), list(tmp_path.iterdir())) == (before, [file])


def test_export_ends_with_status_2_at_another_file(tmp_path):
    (tmp_path / "weights").write_text("years of work")
    result = amp_parity("export", "mine:build", "weights", cwd=tmp_path)
    assert (result.returncode, (tmp_path / "weights").read_text()) == (2, "years of work")
    assert "would be lost" in result.stderr


def test_export_replaces_an_exported_model_but_not_with_a_spoilt_one(tmp_path):
    file = Path(shutil.copy(ROOT / "tests/released/version-1/model.safetensors", tmp_path))
    model, batches = torch.nn.Linear(2, 1), [[torch.ones(2, 2)]]
    export(Regression(model), batches, "fp32", file)
    assert safetensors.torch.load_file(file).keys() == {"body.weight", "body.bias"}
    good = file.read_bytes()
    model.bias.detach().fill_(torch.nan)
    with pytest.raises(CheckpointError, match=r"kept as it was.*body\.bias"):
        export(Regression(model), batches, "fp32", file)
    assert file.read_bytes() == good


@pytest.fixture(scope="module")
def train(transformers):
    with mock.patch.dict(os.environ, PYTHONPATH=f"{ROOT}:{transformers}"), ExitStack() as stack:
        sides, source = Sides(stack), start_source(stack)

        def train(target, precision, **settings):
            with ExitStack() as files:
                given = Settings(f"tests.export.models.{target}", precision, clip=1.0, **settings)
                record = Training(sides, given, UserModel(given, source, files)).run()
            print(record.text())
            assert record.verdict.startswith("PARITY")
            return record

        yield train


@pytest.mark.long
@pytest.mark.parametrize("precision", PRECISIONS)
@pytest.mark.parametrize(
    "target",
    [
        "small:gru", "small:encoder_decoder", "small:channels_last",
        "small:spectral_norm", "small:arithmetic", "pretrained:llama", "pretrained:vit",
    ],
)  # fmt: skip
def test_an_architecture_is_identical(train, target, precision):
    train(target, precision, steps=6, init_scale=1024.0)


@pytest.mark.long
@pytest.mark.parametrize("target", ["small:lstm", "pretrained:t5", "pretrained:distilbert"])
def test_a_further_model_is_identical_in_fp32(train, target):
    """In a low precision, eager torch's own LSTM needs a processor with the instructions."""
    train(target, "fp32", steps=3)


@pytest.mark.long
@pytest.mark.parametrize("precision", PRECISIONS)
@pytest.mark.parametrize("name", ["minilm", "distilgpt2", "resnet"])
def test_a_pretrained_model_is_identical_for_ten_steps(train, name, precision):
    record = train(
        f"pretrained:{name}", precision, steps=10, init_scale=2.0**20, backoff_factor=1 / 16
    )
    assert (0 < len(record.skipped_steps) < 6) == (precision == "fp16")
    assert len({point.pointers for point in record.sides["java"].history[6:]}) == 1


@pytest.mark.long
def test_a_size_that_takes_another_branch_is_an_error_and_no_drift(train):
    with pytest.raises(CouldNotRun, match=r"right only if .*given float32\[3, 4\]"):
        train("small:branch_on_a_size", "fp32")
