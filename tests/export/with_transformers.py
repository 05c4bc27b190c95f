"""test_pretrained.py runs these in a process that has transformers, on the folders in SAVED."""

import json
import os
from pathlib import Path

import peft
import pytest
import torch
from safetensors.torch import load_file
from torch import nn

from parity_tests.export.origins import Origins
from parity_tests.export.pretrained import describe
from python_ref.checkpoint import load_weights, save_weights
from tests.export.models import hugging_face
from tests.export.test_pretrained import MODELS

SAVED = Path(os.environ["SAVED"])
BASES = {"llama": hugging_face.llama_base, "qwen": hugging_face.qwen_base}


def built(function):
    torch.manual_seed(0)  # as the export did
    return function()


def assert_equal(ours, theirs):
    assert ours.keys() == theirs.keys()
    assert [name for name in ours if not torch.equal(ours[name], theirs[name])] == []


@pytest.mark.parametrize("name", [name for name in MODELS if "lora" not in name])
def test_from_pretrained_has_javas_weights(name):
    model, *_ = built(getattr(hugging_face, name))
    changed, folder = load_file(SAVED / name / "changed.safetensors"), SAVED / name / "saved"
    assert not all(torch.equal(tensor, changed[key]) for key, tensor in model.state_dict().items())
    kind = type(getattr(model, "inner", model))
    loaded, report = kind.from_pretrained(folder, output_loading_info=True)
    assert not any(report.values()), report
    if name == "wrapper":
        model.inner = loaded
        model.load_state_dict(load_file(folder / "wrapper.safetensors"), strict=False)
    assert_equal((model if name == "wrapper" else loaded).state_dict(), changed)


@pytest.mark.parametrize("name", [name for name in MODELS if "lora" in name])
def test_peft_has_javas_weights(name, tmp_path):
    base, folder = built(BASES[name.partition("_")[0]]), SAVED / name / "saved"
    adapter = "mine" if "named" in name else "default"
    loaded = peft.PeftModel.from_pretrained(base, folder, adapter)
    report = loaded.load_adapter(folder, adapter)
    assert (report.missing_keys, report.unexpected_keys) == ([], [])
    changed = load_file(SAVED / name / "changed.safetensors")
    assert all(tensor.any() for key, tensor in changed.items() if f"lora_B.{adapter}" in key)
    assert_equal(loaded.state_dict(), {k: v for k, v in changed.items() if ".unused." not in k})
    if adapter == "default":  # This is the advice with which loadWeights refuses an adapter.
        save_weights(tmp_path / "whole.safetensors", loaded)
        assert_equal(load_file(tmp_path / "whole.safetensors"), changed)


def contents(config):
    """PEFT writes a set, in any order."""
    fields = json.loads(config.read_text())
    return fields | {"target_modules": sorted(fields.get("target_modules", []))}


@pytest.mark.parametrize("name", MODELS)
def test_the_folder_is_that_of_save_pretrained(name, tmp_path):
    model, *_ = built(getattr(hugging_face, name))
    load_weights(SAVED / name / "changed.safetensors", model)
    getattr(model, "inner", model).save_pretrained(tmp_path)
    ours, theirs = SAVED / name / "saved", tmp_path / ("mine" if "named" in name else "")
    files = {file.name for file in theirs.iterdir()} - {"README.md"}
    assert {file.name for file in ours.iterdir()} - {"wrapper.safetensors"} == files
    for file in files:
        if file.endswith(".json"):
            assert contents(ours / file) == contents(theirs / file)
        else:
            assert_equal(load_file(ours / file), load_file(theirs / file))


@pytest.mark.parametrize("name", ["t5", "mixtral", "llama_with_lora"])
def test_describing_changes_nothing(name, tmp_path, monkeypatch, capfd):
    def state():
        configs = [model.config, model.generation_config, getattr(model, "peft_config", None)]
        versions = [tensor._version for tensor in model.state_dict(keep_vars=True).values()]
        return repr([vars(configs[0]), *configs[1:]]), versions, torch.get_rng_state().tolist()

    model, *_ = built(getattr(hugging_face, name))
    monkeypatch.chdir(tmp_path)
    before, _ = state(), capfd.readouterr()
    assert "refusal" not in describe(model)
    assert (state(), list(tmp_path.iterdir()), tuple(capfd.readouterr())) == (before, [], ("", ""))
    model.save_pretrained(tmp_path)
    assert state() != before or "lora" in name


def with_a_trained_base():
    model = peft.get_peft_model(hugging_face.llama_base(), peft.LoraConfig())
    model.model.model.norm.requires_grad_(True)
    return model


def with_two_adapters():
    model = peft.get_peft_model(hugging_face.llama_base(), peft.LoraConfig())
    model.add_adapter("second", peft.LoraConfig())
    model.base_model.set_adapter(["default", "second"])
    return model


def with_injected_lora():
    return peft.inject_adapter_in_model(peft.LoraConfig(), hugging_face.llama_base())


def with_a_prompt():
    config = peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=2)
    return peft.get_peft_model(hugging_face.llama_base(), config)


def with_a_bad_generation_config():
    model = hugging_face.llama_base()
    model.generation_config.temperature = 0.5
    return model


@pytest.mark.parametrize(
    ("model", "reason"),
    [
        (with_a_trained_base, "leaves out base_model.model.model.norm.weight"),
        (with_two_adapters, "several active adapters"),
        (with_injected_lora, "get_peft_model"),
        (with_a_prompt, "computes prompt_embeddings"),
        (with_a_bad_generation_config, "temperature"),
        (lambda: hugging_face.Wrapper().requires_grad_(True), "(inner, teacher)"),
    ],
)
def test_a_folder_that_would_be_another_model_is_refused(model, reason):
    assert reason in describe(model())["refusal"]


def test_other_models_have_no_description():
    assert describe(nn.Linear(2, 2)) is None


def test_a_copy_that_was_changed_has_no_origin():
    with Origins({"weight": (weight := torch.randn(2, 3))}) as origins:
        moved, changed = weight.T.contiguous(), weight.T.contiguous().neg_()
    assert origins.of(moved) == {"view": "weight", "shape": [3, 2], "strides": [1, 3], "offset": 0}
    assert origins.of(changed) is None
