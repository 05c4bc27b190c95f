"""`parity_tests.check_loop`, on right loops, wrong ones, and ones that show nothing."""

import contextlib
import json
import linecache
import os
import sys
import time

import numpy
import pytest
import torch

import python_ref
from parity_tests import CouldNotRun, check_loop
from parity_tests.loop import check, faults
from parity_tests.loop.subject import Loop
from tests.loop.loops import faulty, recipes, right
from tests.loop.loops.parts import backward, batches, loops_in, loss_of, setup, step, train
from tests.support import ROOT

# Those that no single line of the loop is to blame for, or whose line is a shared helper's.
WITHOUT_A_MARK = {
    faulty.reads_the_scale_only_once,
    faulty.sets_the_rate_by_scaled_gradients,
    faulty.decays_weights_on_a_skip_too,
    faulty.decays_weights_by_no_more_than_rounding,
    faulty.counts_a_skip_in_the_optimizer_state,
    faulty.pins_the_scale_in_a_subclass,
    faulty.takes_away_the_backoff,
    faulty.resumes_without_the_scaler,
    faulty.loads_the_same_state_each_epoch,
    faulty.overflows_in_front_of_batch_norm,
}


# A check takes a second or two, so `make test` has only a few loops for each law.
QUICK = {
    faulty.decays_weights_on_a_skip_too,
    faulty.pins_the_scale,
    faulty.replaces_nan_in_one_layer,
    faulty.skips_update_too_for_a_bad_norm,
    faulty.steps_on_scaled_gradients,
    faulty.trains_in_bfloat16_inside_a_region,
    faulty.unscales_float16_weights,
    right.adversaries_with_one_scaler,
    right.bfloat16_with_no_scaler,
}
long = pytest.mark.long


def each(loops):
    cases = (pytest.param(f, id=f.__name__, marks=() if f in QUICK else long) for f in loops)
    return pytest.mark.parametrize("loop", list(cases))


@each(loops_in(recipes) + loops_in(right))
def test_a_right_loop_passes(loop):
    report = check_loop(loop)
    report.require_parity()
    assert (bool(report), report.exit_status, report.notes) == (True, 0, [])


@each(loops_in(faulty))
def test_a_faulty_loop_fails_for_its_cause_and_at_its_line(loop):
    report = check_loop(loop)
    assert [fault.cause for fault in report.faults] == loop.causes, report.text()
    assert (bool(report), report.exit_status) == (False, 1)
    assert not report.not_shown or "(in the run as written)" in report.not_shown
    for fault in report.faults:
        if fault.cause not in ("overflow-lingers", "buffer-is-not-finite"):
            assert (fault.cause in source_of(fault)) == (loop not in WITHOUT_A_MARK)


def source_of(fault):
    file, _, number = (fault.line or ":0").rpartition(":")
    return linecache.getline(file, int(number))


def test_every_cause_has_a_faulty_loop_and_a_row_in_the_manual():
    page = (ROOT / "docs/guide-training-script.md").read_text()
    tests = "".join(file.read_text() for file in (ROOT / "tests/loop").rglob("*.py"))
    assert [cause for cause in faults.CAUSES if f'"{cause}"' not in tests] == []
    assert [cause for cause in faults.CAUSES if f"| `{cause}` |" not in page] == []


@long
@pytest.mark.parametrize(
    ("loop", "number", "tensor"),
    [
        (faulty.leaves_a_late_loss_unscaled, 16, "0.weight"),
        (faulty.counts_a_skip_in_the_optimizer_state, 2, "step of 0.weight"),
        (faulty.overflows_in_front_of_batch_norm, 3, "1.running_mean"),
    ],
)
def test_the_report_names_the_first_step_and_tensor(loop, number, tensor):
    report = check_loop(loop)
    fault = json.loads(report.as_json())["faults"][0]
    assert (fault["step"], fault["tensor"]) == (number, tensor)
    assert f"{fault['cause']} at step {number}" in repr(report)
    with pytest.raises(AssertionError, match=f"(?s)Broken: {fault['law']}.*{tensor}"):
        report.require_parity()


def endless():
    parts = setup(kind=torch.optim.SGD)
    while True:
        with contextlib.suppress(BaseException):
            train(*parts)


@long
def test_an_endless_loop_is_stopped_although_it_swallows_exceptions():
    report = check_loop(endless, steps=4)
    assert report
    assert "stopped after step 4" in report.verdict


@long
def test_without_a_number_of_steps_a_script_must_end_but_a_function_need_not(monkeypatch):
    monkeypatch.setattr(check, "_MOST_STEPS", 4)
    assert check_loop(endless)
    report = check.apply_laws(Loop("endless", endless, is_script=True), print)
    assert (report.exit_status, "had not ended after 4 steps" in report.verdict) == (2, True)


@long
def test_a_slow_script_is_stopped_by_the_clock(monkeypatch):
    monkeypatch.setattr(check, "_MOST_SECONDS", 0.2)
    assert "had not ended" in check.apply_laws(Loop("", endless, is_script=True), print).verdict


def averaging(move, *, at_each_batch):
    model, optimizer, scaler = setup()
    average = [parameter.detach().clone() for parameter in model.parameters()]
    for number, batch in enumerate(batches(8), 1):
        scaler.scale(loss_of(model, batch)).backward()
        if number % 2 == 0:
            step(optimizer, scaler)
            optimizer.zero_grad()
        if number % 2 == 0 or at_each_batch:
            with torch.no_grad():
                move(average, list(model.parameters()))


@long
@pytest.mark.parametrize(
    ("move", "at_each_batch"),
    [
        (lambda old, new: old[0].mul_(0.9).add_(new[0].data, alpha=0.1), True),
        (lambda old, new: old[0].copy_(0.9 * old[0] + 0.1 * new[0]), False),
        (lambda old, new: old[0].sub_(0.1 * (old[0] - new[0])), False),
        (lambda old, new: torch._foreach_lerp_(old, new, 0.1), False),
    ],
)
def test_a_moving_average_that_moves_too_often_is_named(move, at_each_batch):
    report = check_loop(lambda: averaging(move, at_each_batch=at_each_batch))
    assert report
    named = f"Note: The moving average at {__file__}:{move.__code__.co_firstlineno} moves"
    assert f"{named} in a skipped step" in report.text()
    assert (f"{named} at each accumulated batch" in report.text()) == at_each_batch


@long
def test_allowing_a_finding_hides_no_other():
    loop, causes = faulty.clamps_scaled_gradients, faulty.clamps_scaled_gradients.causes
    assert [fault.cause for fault in check_loop(loop, allow=causes[:1]).faults] == causes[1:]
    allowed = check_loop(faulty.trains_inside_a_region, allow="step-in-a-caching-region")
    assert allowed
    assert "allowed: step-in-a-caching-region at step 1" in allowed.verdict


def test_the_same_law_is_tried_beyond_a_finding_that_is_allowed():
    def loop():
        model, optimizer, scaler = setup()
        for batch in batches():
            backward(model, optimizer, scaler, batch)
            model[0].weight.grad.nan_to_num_(0, 0, 0)
            scaler.step(optimizer)
            scaler.update(scaler.get_scale())

    report = check_loop(loop, allow=["overflow-is-hidden"])
    assert [fault.cause for fault in report.faults] == ["scale-is-pinned"]


def test_a_cause_that_does_not_exist_cannot_be_allowed():
    with pytest.raises(CouldNotRun, match=r"no cause named 'clipping'.*scale-is-pinned"):
        check_loop(recipes.typical, allow=["clipping"])


@long
def test_the_verdict_names_what_was_not_tried():
    assert "trained without the scaler: " in check_loop(right.second_optimizer_in_float32).verdict
    assert (
        "renormalised or restored"
        in check_loop(right.weights_that_are_normalised_after_each_step).verdict
    )


def endless_with_no_scaler():
    (weight := torch.ones(1, requires_grad=True)).sum().backward()
    optimizer = torch.optim.SGD([weight])
    while True:
        optimizer.step()


def raises_on_an_overflow():
    model, optimizer, scaler = setup()
    for batch in batches():
        backward(model, optimizer, scaler, batch)
        scaler.unscale_(optimizer)
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1, error_if_nonfinite=True)
        step(optimizer, scaler)


def stops_at_an_overflow():
    model, optimizer, scaler = setup()
    for batch in batches():
        before = scaler.get_scale()
        train(model, optimizer, scaler, [batch])
        if scaler.get_scale() < before:
            return


def drops_the_scaled_loss():
    model, optimizer, scaler = setup()
    for batch in batches():
        optimizer.zero_grad()
        scaler.scale(loss := loss_of(model, batch))
        (loss * scaler.get_scale()).backward()
        step(optimizer, scaler)


def keeps_a_layer_in_float16():
    model, optimizer, scaler = setup()
    factor = torch.from_numpy(numpy.full((8, 8), 1e-3, "float16"))
    model[1].forward = lambda x: torch.zeros_like(factor).copy_(x) * factor
    train(model, optimizer, scaler)


def has_its_own_randomness():
    torch.manual_seed(time.time_ns())
    train(*setup())


def in_float32():
    model, optimizer, _ = setup()
    for x, _ in batches():
        model(x).sum().backward()
        optimizer.step()


def scales_by_hand():
    model, optimizer, _ = setup()
    for batch in batches():
        optimizer.zero_grad()
        (128 * loss_of(model, batch)).backward()
        if all(p.grad.div_(128).isfinite().all() for p in model.parameters()):
            optimizer.step()


def times(factor, count):
    return [(x * factor, y) for x, y in batches(count)]


@pytest.mark.parametrize(
    ("loop", "words"),
    [
        (lambda: None, "never takes a step"),
        pytest.param(endless_with_no_scaler, "never takes a step", marks=long),
        (in_float32, "uses no mixed precision"),
        pytest.param(scales_by_hand, "in a way of its own", marks=long),
        (lambda: train(*setup(), batches(2)), "too few steps: 2"),
        (lambda: train(*setup(lr=0)), "no weight ever moves"),
        pytest.param(
            lambda: train(*setup(), times(torch.nan, 4)),
            "every step overflows even in float32",
            marks=long,
        ),
        pytest.param(
            lambda: train(*setup()[:2], python_ref.GradScaler("cpu", hysteresis=7)),
            "hysteresis",
            marks=long,
        ),
        pytest.param(
            raises_on_an_overflow, "(in the run with an overflow injected at step 2)", marks=long
        ),
        pytest.param(
            stops_at_an_overflow, "none moves a weight after the injected overflow", marks=long
        ),
        pytest.param(
            lambda: train(*setup(kind=torch.optim.SGD, lr=1e30)),
            "only one moves a weight",
            marks=long,
        ),
        pytest.param(drops_the_scaled_loss, "injected at step 2 reached no optimizer", marks=long),
        pytest.param(keeps_a_layer_in_float16, "gradients pass through float16", marks=long),
        pytest.param(has_its_own_randomness, "not repeatable", marks=long),
    ],
)
def test_a_loop_that_shows_nothing_does_not_pass(loop, words):
    report = check_loop(loop)
    assert (bool(report), report.exit_status) == (False, 2), report.text()
    assert report.verdict.startswith("COULD NOT RUN")
    assert words in report.verdict


@pytest.mark.parametrize(
    ("loop", "words"),
    [
        (lambda: 1 / 0, "(?s)raised ZeroDivisionError.*test_loops.py"),
        (lambda: sys.exit(0), "raised SystemExit: 0"),
        (lambda steps: None, "missing 1 required positional argument"),
        (torch.nn.Identity(), r"Write check_loop\(train\)"),
    ],
)
def test_a_loop_that_cannot_run_raises_with_the_cause(loop, words):
    with pytest.raises(CouldNotRun, match=words):
        check_loop(loop)


def test_the_callers_files_and_objects_stay_as_they_are(tmp_path):
    (checkpoint := tmp_path / "best.pt").write_text("a week of training")
    parts, calls = setup(), dict(vars(torch.nn.Module))
    weight, state = parts[0][0].weight.clone(), torch.get_rng_state()
    assert check_loop(lambda: torch.save(train(*parts), checkpoint))
    assert checkpoint.read_text() == "a week of training"
    assert parts[0][0].weight.equal(weight)
    assert (torch.get_rng_state().equal(state), dict(vars(torch.nn.Module))) == (True, calls)


@long
def test_where_there_is_a_gpu_the_function_is_sent_to_a_new_process(monkeypatch):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    monkeypatch.setattr(os, "fork", None)
    report = check_loop(lambda: faulty.clips_scaled_gradients())
    assert [fault.cause for fault in report.faults] == ["scaled-gradients-are-changed"]
