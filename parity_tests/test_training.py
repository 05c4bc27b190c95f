"""A Java training run is the Python run: every weight, after every step, identical."""

import os
from contextlib import ExitStack
from dataclasses import replace
from statistics import fmean
from unittest import mock

import pytest
from safetensors.numpy import load_file, save_file

from parity_tests.export.command import start_source
from parity_tests.train.sides import Sides
from parity_tests.train.training import Training
from parity_tests.train.user_model import UserModel
from python_ref.workloads.settings import PRECISIONS, WORKLOADS, Settings

EXPORTED = "parity_tests.export.sample:build"


def long_but(quick, values):
    return [v if v in quick else pytest.param(v, marks=pytest.mark.long) for v in values]


@pytest.fixture(scope="module")
def sides():
    with ExitStack() as stack:
        with mock.patch.dict(os.environ, JAVA_TOOL_OPTIONS="-XX:TieredStopAtLevel=1"):
            sides = Sides(stack)  # in runs as short as these, the JVM's second compiler only costs
        yield sides


@pytest.fixture(scope="module")
def train(sides):
    """Returns a function that trains on all sides, and requires that they are identical."""
    with ExitStack() as stack:
        source = start_source(stack)

        def train(settings):
            model = UserModel(settings, source, stack) if settings.is_users_model else None
            (training := Training(sides, settings, model)).run().require_parity()
            return training

        yield train


def bits(file):
    return {name: tensor.tobytes() for name, tensor in load_file(file).items()}


@pytest.mark.parametrize("precision", long_but(["fp16"], PRECISIONS))
@pytest.mark.parametrize("workload", long_but(["mlp", "optimizers"], WORKLOADS))
def test_200_steps_are_identical_and_learn(train, workload, precision):
    report = train(Settings(workload, precision)).report
    history = report.sides["java"].history
    assert len(history) == 200
    assert len({point.pointers for point in history[30:]}) == 1
    for phase, name in enumerate(report.phases):
        losses = [point.losses[phase] for point in history]
        assert fmean(losses[-20:]) < 0.95 * fmean(losses[:5]), name
        if name == "discriminator":  # no answer that ignores the image gets below ln 2
            assert fmean(losses[-20:]) < 0.6
    for scaling in (report.skipped_steps, report.backoffs, report.growths):
        assert bool(scaling) == (precision == "fp16")


@pytest.mark.parametrize("precision", ["fp32", "bf16"])
@pytest.mark.parametrize("workload", WORKLOADS)
def test_the_first_steps_are_identical_without_a_scaler(train, workload, precision):
    train(Settings(workload, precision, steps=6))


@pytest.mark.parametrize(
    "settings",
    [
        Settings("mlp", accumulate=3, clip=0.1, dropout=0.2, growth_factor=2.7, backoff_factor=0.3),
        Settings("gan", accumulate=2, fused=True),
        Settings("transformer", clip=0.5, fused=True, seed=7),
    ],
    ids=lambda settings: settings.workload,
)
def test_accumulation_clipping_and_fused_adam_are_identical(train, settings):
    assert train(replace(settings, steps=20, init_scale=2.0**22)).report.skipped_steps


@pytest.mark.parametrize("precision", long_but(["fp16"], PRECISIONS))
def test_an_exported_model_is_identical(train, precision):
    report = train(Settings(EXPORTED, precision, steps=12, clip=1.0, init_scale=2.0**17)).report
    assert len({point.pointers for point in report.sides["java"].history[6:]}) == 1
    assert (0 < len(report.skipped_steps) < 6) == (precision == "fp16")


def give_java(sides, monkeypatch, **other_settings):
    def ask(method, *arguments, ask=sides.in_java[0].ask):
        ask(method, *((arguments[0] | other_settings, None) if method == "start" else arguments))

    monkeypatch.setattr(sides.in_java[0], "ask", ask)


@pytest.mark.parametrize("changed", ["precision", "fused", "weights"])
def test_the_comparison_can_fail(sides, train, monkeypatch, tmp_path, changed):
    """Java is given another precision, another Adam, or weights with one other bit."""
    train(Settings("mlp", steps=1, init_scale=1.0)).save_weights(tmp_path)
    weights = load_file(same := str(tmp_path / "torch.safetensors"))
    weights["head.weight"].view("i4").flat[0] += 1
    save_file(weights, moved := str(tmp_path / "moved"))
    faults = {"precision": "fp32", "fused": True, "weights": moved}
    give_java(sides, monkeypatch, **{changed: faults[changed]})
    report = Training(sides, Settings("mlp", "bf16", steps=5, weights=same)).run()
    assert (report.exit_status, report.sides["reference"].divergence) == (1, None)
    assert report.divergence.step <= 2
    assert report.divergence.size.startswith("1 of 320") == (changed == "weights")


@pytest.mark.parametrize("workload", long_but(["gan"], [*WORKLOADS, EXPORTED]))
def test_a_run_resumed_in_the_other_language_is_the_run_that_never_stopped(
    train, workload, tmp_path
):
    settings = Settings(
        workload, steps=24, dropout=0.1, init_scale=2.0**22, fused=workload == "gan"
    )
    (whole := train(settings)).save_weights(tmp_path)
    expected = bits(tmp_path / "torch.safetensors")
    # This step was clean and brought no growth, so that the tracker is not 0.
    scales = {point.step: point.scale for point in whole.report.sides["torch"].history}
    stop = next(step for step in range(14, 22) if scales[step] == scales[step - 1])
    first_part, writers = train(replace(settings, steps=stop)), ("reference", "java")
    for writer in writers:
        first_part.save_checkpoint(tmp_path / writer, writer)
    for writer in writers:
        train(replace(settings, resume=str(tmp_path / writer))).save_weights(tmp_path)
        assert bits(tmp_path / "java.safetensors") == expected
    saved = load_file(tmp_path / "reference")
    assert min(saved["scaler._growth_tracker"], saved["skips.total"]) > 0
    if not settings.is_users_model:  # whose scheduler only Python can save
        assert bits(tmp_path / "java") == bits(tmp_path / "reference")
