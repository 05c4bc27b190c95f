"""Export replaces nothing but an exported model."""

import shutil
from pathlib import Path

import pytest
import safetensors.torch
import torch

from parity_tests.cli.export import export as export_command
from python_ref._files.output import OutputError
from python_ref.checkpoint import CheckpointError, save_weights
from tests.export.beside_java import exported
from tests.export.models.small import given
from tests.support import ROOT, amp_parity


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
    model = torch.nn.Linear(2, 1)
    exported(lambda: given(model, [2]), file)
    assert safetensors.torch.load_file(file).keys() == {"body.weight", "body.bias"}
    good = file.read_bytes()
    model.bias.detach().fill_(torch.nan)
    with pytest.raises(CheckpointError, match=r"kept as it was.*body\.bias"):
        exported(lambda: given(model, [2]), file)
    assert file.read_bytes() == good
