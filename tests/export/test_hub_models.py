"""Hugging Face's models train and predict in Java as they are, with eager torch's bits."""

import importlib
import os
import sys
from contextlib import ExitStack
from unittest import mock

import pytest

from parity_tests.errors import CouldNotRun
from parity_tests.export.command import start_source
from parity_tests.train.sides import Sides
from parity_tests.train.training import Training
from parity_tests.train.user_model import UserModel
from python_ref.workloads.settings import PRECISIONS, Settings
from tests.export.beside_java import exported
from tests.support import ROOT

pytestmark = pytest.mark.long


@pytest.fixture(scope="module")
def hub(transformers):
    with mock.patch.object(sys, "path", [*sys.path, str(transformers)]):
        yield importlib.import_module("tests.export.models.hub")


@pytest.fixture(scope="module")
def further(hub):
    return importlib.import_module("tests.export.models.further")


@pytest.fixture(scope="module")
def train(transformers):
    with mock.patch.dict(os.environ, PYTHONPATH=f"{ROOT}:{transformers}"), ExitStack() as stack:
        sides, source = Sides(stack), start_source(stack)

        def train(name, precision, module="hub", **settings):
            with ExitStack() as files:
                target = f"tests.export.models.{module}:{name}"
                given = Settings(target, precision, steps=10, clip=1.0, **settings)
                record = Training(sides, given, UserModel(given, source, files)).run()
            print(record.text())
            assert record.verdict.startswith("PARITY")
            return record

        yield train


@pytest.mark.parametrize("precision", PRECISIONS)
@pytest.mark.parametrize(
    "name",
    [
        "bert", "llama", "llama_with_lora", "llama_with_lora_and_checkpoints", "qwen_with_lora",
        "qwen3_with_lora_and_reentrant_checkpoints", "t5", "whisper", "vit", "mixtral", "wav2vec2",
    ],
)  # fmt: skip
def test_an_architecture_is_identical_for_ten_steps(train, name, precision):
    train(name, precision, init_scale=1024.0)


@pytest.mark.parametrize(
    "name",
    [
        "bart", "clip", "convnext_v2", "deberta_v2", "gemma2", "mamba", "modernbert", "segformer",
        "swin",
    ],
)  # fmt: skip
def test_a_further_architecture_trains_and_predicts(train, java, further, name):
    train(name, "bf16", "further")
    java.require_the_same(getattr(further, name), "fp16")


def test_the_backward_pass_that_bloom_has_in_python_is_refused(further, tmp_path):
    with pytest.raises(CouldNotRun, match=r"modeling_bloom\.py.*autograd function GeLUFunction"):
        exported(further.bloom, tmp_path / "model")


@pytest.mark.parametrize("name", ["bert", "llama_with_lora", "t5", "whisper"])
def test_one_batch_is_enough_to_train_on_all_and_to_predict(java, hub, name):
    java.require_the_same(getattr(hub, name), batches=1)
    assert any(note.startswith("It also predicts from") for note in java.notes)


def test_masks_that_numpy_draws_are_refused(hub, tmp_path):
    with pytest.raises(CouldNotRun, match=r"modeling_wav2vec2\.py.*NumPy's random generator"):
        exported(hub.wav2vec2_with_masks_from_numpy, tmp_path / "model")


@pytest.mark.parametrize("name", ["t5_small", "distilbert"])
def test_a_further_pretrained_model_is_identical_in_fp32(train, name):
    train(name, "fp32")


@pytest.mark.parametrize("precision", PRECISIONS)
@pytest.mark.parametrize("name", ["minilm", "distilgpt2", "resnet"])
def test_a_pretrained_model_is_identical_for_ten_steps(train, name, precision):
    record = train(name, precision, init_scale=2.0**20, backoff_factor=1 / 16)
    assert (0 < len(record.skipped_steps) < 6) == (precision == "fp16")
    assert len({point.pointers for point in record.sides["java"].history[6:]}) == 1
