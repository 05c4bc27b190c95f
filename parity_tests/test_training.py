"""A Java training run is the Python run: every weight, after every step, identical."""

import math
from contextlib import ExitStack
from dataclasses import replace
from itertools import pairwise
from statistics import fmean

import pytest
from safetensors.numpy import load_file, save_file

from parity_tests.export.command import start_source
from parity_tests.train.comparison import Comparison
from parity_tests.train.own_model import OwnModel
from parity_tests.train.sides import Plan, java_arguments, start_sides
from python_ref.workloads.settings import PRECISIONS, WORKLOADS, Settings


@pytest.fixture(scope="module")
def sides():
    with ExitStack() as stack:
        yield start_sides(1, stack)


def train(sides, settings):
    comparison = Comparison(sides, Plan(settings))
    comparison.run()
    return comparison


def assert_identical(record):
    assert [side.divergence for side in record.sides.values()] == [None] * 3, record.verdict
    assert record.verdict.startswith("PARITY")


@pytest.mark.parametrize("precision", PRECISIONS)
@pytest.mark.parametrize("workload", WORKLOADS)
def test_200_steps_are_identical_and_learn(sides, workload, precision):
    record = train(sides, Settings(workload, precision)).record
    assert_identical(record)
    history = record.sides["java"].history
    assert len(history) == 200
    assert len({point.pointers for point in history[30:]}) == 1
    for phase, name in enumerate(record.phases):
        losses = [point.losses[phase] for point in history]
        assert fmean(losses[-20:]) < 0.95 * fmean(losses[:5]), name
        if name == "discriminator":  # no answer that ignores the image gets below ln 2
            assert fmean(losses[-20:]) < 0.6
    is_scaled = precision == "fp16"
    assert [bool(n) for n in (record.skipped_steps, record.backoffs, record.growths)] == [
        is_scaled
    ] * 3


@pytest.mark.parametrize(
    "settings",
    [
        Settings("mlp", accumulate=3, clip=0.1, dropout=0.2, growth_factor=2.7, backoff_factor=0.3),
        Settings("gan", accumulate=2, fused=True),
        Settings("transformer", clip=0.5, fused=True, seed=7),
    ],
    ids=lambda settings: settings.workload,
)
def test_accumulation_clipping_and_fused_adam_are_identical(sides, settings):
    record = train(sides, replace(settings, steps=40, init_scale=2.0**22)).record
    assert_identical(record)
    assert 0 < len(record.skipped_steps) < 20


def with_other_weights(sides, folder, change):
    train(sides, Settings("mlp", steps=1)).save_weights(folder)
    weights = load_file(folder / "torch.safetensors")
    save_file({name: change(name, tensor) for name, tensor in weights.items()}, folder / "changed")
    return str(folder / "torch.safetensors"), str(folder / "changed")


@pytest.mark.parametrize("fault", ["another precision", "another Adam", "one bit"])
def test_the_comparison_can_fail(sides, monkeypatch, tmp_path, fault):
    def one_bit(name, tensor):
        tensor.view("i4").flat[0] += name == "head.weight"
        return tensor

    weights, moved = with_other_weights(sides, tmp_path, one_bit)
    in_java = {
        "another precision": {"precision": "fp32"},
        "another Adam": {"fused": True},
        "one bit": {"weights": moved},
    }
    settings = Settings("mlp", "bf16", steps=5, weights=weights)
    arguments = java_arguments(Plan(replace(settings, **in_java[fault])))
    monkeypatch.setattr("parity_tests.train.sides.java_arguments", lambda plan: arguments)
    record = train(sides, settings).record
    assert record.exit_status == 1
    assert record.sides["reference"].divergence is None
    assert record.sides["java"].divergence.step <= 2
    assert record.sides["java"].divergence.size.startswith("1 of 320") == (fault == "one bit")


def test_a_run_that_never_steps_on_a_finite_loss_shows_nothing(sides, tmp_path):
    _, ruined = with_other_weights(sides, tmp_path, lambda name, tensor: tensor * math.nan)
    for settings in (
        Settings("mlp", "fp32", steps=3, weights=ruined),
        Settings("mlp", steps=3, init_scale=2.0**100),
    ):
        record = train(sides, settings).record
        assert (record.exit_status, record.verdict[:13]) == (2, "COULD NOT RUN")


@pytest.mark.parametrize("workload", WORKLOADS)
def test_a_run_resumed_in_the_other_language_is_the_run_that_never_stopped(
    sides, workload, tmp_path
):
    settings = Settings(
        workload, steps=44, dropout=0.1, init_scale=2.0**22, fused=workload == "gan"
    )
    whole = train(sides, settings)
    whole.save_weights(tmp_path)
    expected = load_file(tmp_path / "torch.safetensors")
    assert whole.record.skipped_steps
    # After a clean step that brought no growth, so that the tracker is not 0.
    stop = next(
        now.step
        for before, now in pairwise(whole.record.sides["torch"].history[20:])
        if now.scale == before.scale
    )
    first_part = train(sides, replace(settings, steps=stop))
    for writer in ("reference", "java"):
        first_part.save_checkpoint(tmp_path / writer, writer)
    for writer in ("reference", "java"):
        resumed = train(sides, replace(settings, resume=str(tmp_path / writer)))
        assert_identical(resumed.record)
        resumed.save_weights(tmp_path)
        ended = load_file(tmp_path / "java.safetensors")
        assert {name: ended[name].tobytes() for name in ended} == {
            name: expected[name].tobytes() for name in expected
        }
    python, java = (load_file(tmp_path / writer) for writer in ("reference", "java"))
    assert python["scaler._growth_tracker"] > 0
    assert python["skips.total"] > 0
    assert {name: java[name].tobytes() for name in java} == {
        name: python[name].tobytes() for name in python
    }


@pytest.fixture(scope="module")
def train_own(sides):
    with ExitStack() as stack:
        source = start_source(stack)

        def train_own(settings):
            own = OwnModel(Plan(settings), source, stack)
            comparison = Comparison(sides, own.plan, own)
            comparison.run()
            return comparison

        yield train_own


SAMPLE = Settings("parity_tests.export.sample:build", steps=12, clip=1.0, init_scale=2.0**17)


@pytest.mark.parametrize("precision", PRECISIONS)
def test_an_exported_model_is_identical(train_own, precision):
    record = train_own(replace(SAMPLE, precision=precision)).record
    assert_identical(record)
    assert len({point.pointers for point in record.sides["java"].history[6:]}) == 1
    assert (0 < len(record.skipped_steps) < 6) == (precision == "fp16")


def test_an_exported_model_and_its_scheduler_resume_from_either_language(train_own, tmp_path):
    train_own(SAMPLE).save_weights(tmp_path)
    whole = (tmp_path / "java.safetensors").read_bytes()
    first_part, writers = train_own(replace(SAMPLE, steps=7)), ("reference", "java")
    for writer in writers:
        first_part.save_checkpoint(tmp_path / writer, writer)
    for writer in writers:
        resumed = train_own(replace(SAMPLE, resume=str(tmp_path / writer)))
        assert_identical(resumed.record)
        resumed.save_weights(tmp_path)
        assert (tmp_path / "java.safetensors").read_bytes() == whole
