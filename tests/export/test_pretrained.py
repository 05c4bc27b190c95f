"""What Java saves is what save_pretrained would, and Hugging Face loads it with Java's bits."""

import sys
from pathlib import Path

import pytest

from tests.support import ROOT, amp_parity, java_command, run

pytestmark = pytest.mark.long
HERE = Path(__file__).parent
# Each has the advice with which loadWeights refuses its file, if it does.
MODELS = {
    "bert": None,
    "t5": None,
    "whisper": None,
    "llama_with_lora": "PeftModel.from_pretrained",
    "qwen_with_a_named_lora_and_a_head": "PeftModel.from_pretrained",
    "vit": "from_pretrained changes",
    "mixtral": "from_pretrained changes",
    "nomic": "from_pretrained changes",
    "wrapper": "from_pretrained changes",
}


@pytest.fixture(scope="module")
def saved(tmp_path_factory, transformers):
    """Returns a folder with one folder for each model."""
    folder = tmp_path_factory.mktemp("pretrained")
    for name in MODELS:
        arguments = f"tests.export.models.hugging_face:{name}", f"{name}/exported.safetensors"
        result = amp_parity("export", *arguments, cwd=folder, PYTHONPATH=f"{ROOT}:{transformers}")
        assert result.returncode == 0, result.stderr
    result = run([*java_command(HERE / "SavePretrained.java"), *MODELS], folder)
    assert result.returncode == 0, result.stderr
    return folder


def test_hugging_face_loads_what_java_has_saved(saved, transformers):
    """Those checks import transformers, which this process does not have."""
    command = [sys.executable, "-m", "pytest", "-q", HERE / "with_transformers.py"]
    result = run(command, ROOT, PYTHONPATH=f"{ROOT}:{transformers}", SAVED=saved)
    assert result.returncode == 0, result.stdout + result.stderr


@pytest.mark.parametrize(("name", "advice"), MODELS.items())
def test_java_loads_it_too_or_says_how(saved, name, advice):
    if advice:
        assert advice in (saved / name / "refusal.txt").read_text()
    else:
        reloaded = (saved / name / "reloaded.safetensors").read_bytes()
        assert reloaded == (saved / name / "changed.safetensors").read_bytes()


def test_a_refusal_is_told_at_the_export_and_again_in_java(tmp_path, transformers):
    arguments = "tests.export.models.hugging_face:bert_with_another_head", "exported.safetensors"
    result = amp_parity("export", *arguments, cwd=tmp_path, PYTHONPATH=f"{ROOT}:{transformers}")
    reason = "differs from it in classifier.0.bias"
    assert (result.returncode, reason in result.stdout) == (0, True), result.stderr
    assert reason in run([*java_command(HERE / "SavePretrained.java"), "."], tmp_path).stderr
    assert not (tmp_path / "saved").exists()
