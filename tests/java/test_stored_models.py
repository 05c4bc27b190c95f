"""A model that an earlier release exported still trains with eager Python's bits."""

import pytest
import safetensors.torch
import torch

from parity_tests.export.sample import Sample
from parity_tests.processes.natives import wheel_libtorch
from tests.support import RELEASED, ROOT, java_command, run

BATCH = RELEASED.with_name("version-1") / "batch.safetensors"


def trained_in_python(file, steps):
    model, stored = Sample(), safetensors.torch.load_file(file)
    for name, tensor in [*model.named_parameters(), *model.named_buffers()]:
        tensor.detach().copy_(stored[name])
    batch = [tensor for _, tensor in sorted(safetensors.torch.load_file(BATCH).items())]
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    torch.manual_seed(0)
    for _ in range(steps):
        optimizer.zero_grad()
        with torch.autocast("cpu", torch.bfloat16):
            loss, _ = model(*batch)
        loss.backward()
        optimizer.step()
    return bits(model.state_dict())


def bits(tensors):
    return {name: tensor.numpy().tobytes() for name, tensor in tensors.items()}


@pytest.mark.long
@pytest.mark.parametrize("version", ["version-1", "version-2"])
def test_a_stored_model_trains_to_pythons_bits(version, tmp_path):
    file = RELEASED.with_name(version) / "model.safetensors"
    command = java_command(ROOT / "tests/java/StoredModel.java")
    arguments = (wheel_libtorch(), file, BATCH, "weights", torch.get_num_threads())
    result = run([*command, *arguments], tmp_path)
    assert result.returncode == 0, result.stderr
    in_java = bits(safetensors.torch.load_file(tmp_path / "weights"))
    assert in_java == trained_in_python(file, steps=10)
    assert in_java != trained_in_python(file, steps=9)
