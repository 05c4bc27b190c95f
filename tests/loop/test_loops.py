"""`parity_tests.check_loop`, on right loops, wrong ones, and ones that show nothing."""

import contextlib
import itertools
import json
import linecache
import random
import sys

import numpy
import pytest
import torch
from torch.amp import GradScaler

import python_ref
from parity_tests import CouldNotRun, check_loop
from parity_tests.loop import check, faults
from tests.loop.loops import faulty, recipes, right
from tests.loop.loops.parts import backward, batches, half, loops_in, loss_of, setup, step, train
from tests.support import ROOT

# Those that no single line of the loop is to blame for, or whose line is a shared helper's.
WITHOUT_A_MARK = {
    faulty.reads_the_scale_only_once,
    faulty.sets_the_rate_by_scaled_gradients,
    faulty.decays_weights_on_a_skip_too,
    faulty.counts_a_skip_in_the_optimizer_state,
    faulty.pins_the_scale_in_a_subclass,
    faulty.takes_away_the_backoff,
    faulty.loads_the_same_state_each_epoch,
}


def each(loops):
    marks = {right.compiled: pytest.mark.long}  # it imports the compiler
    cases = [pytest.param(loop, id=loop.__name__, marks=marks.get(loop, ())) for loop in loops]
    return pytest.mark.parametrize("loop", cases)


@each(loops_in(recipes) + loops_in(right))
def test_a_right_loop_passes(loop):
    report = check_loop(loop)
    report.require_parity()
    assert (bool(report), report.exit_status, report.notes) == (True, 0, [])


@each(loops_in(faulty))
def test_a_faulty_loop_fails_for_its_cause_and_at_its_line(loop):
    report = check_loop(loop)
    assert [fault.cause for fault in report.faults] == loop.causes, report.text()
    assert (bool(report), report.exit_status, report.not_shown) == (False, 1, None)
    for fault in report.faults:
        if fault.cause == "scaler-is-made-anew":
            assert "scaler.scale(" in source_of(fault)
        elif fault.cause not in ("overflow-lingers", "buffer-is-not-finite"):
            assert (fault.cause in source_of(fault)) == (loop not in WITHOUT_A_MARK)


def source_of(fault):
    file, _, number = (fault.line or ":0").rpartition(":")
    return linecache.getline(file, int(number))


def test_every_cause_has_a_faulty_loop_and_a_row_in_the_manual():
    page = (ROOT / "docs/guide-training-script.md").read_text()
    assert {cause for loop in loops_in(faulty) for cause in loop.causes} == set(faults.CAUSES)
    assert [cause for cause in faults.CAUSES if f"| `{cause}` |" not in page] == []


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
    (fault,) = json.loads(report.as_json())["faults"]
    assert (fault["step"], fault["tensor"]) == (number, tensor)
    assert f"{fault['cause']} at step {number}" in repr(report)
    with pytest.raises(AssertionError, match=f"(?s)Broken: {fault['law']}.*{tensor}"):
        report.require_parity()


def test_an_endless_loop_is_stopped_although_it_swallows_exceptions(monkeypatch):
    monkeypatch.setattr(check, "_MOST_STEPS", 10)
    monkeypatch.setattr(overflow_law, "_LONG_WATCH", 30)

    def loop():
        parts = setup(kind=torch.optim.SGD)
        while True:
            with contextlib.suppress(Exception):
                train(*parts)

    report = check_loop(loop)
    assert report
    assert "up to step 30, then stopped; other runs stopped after step 10" in report.verdict


def test_the_verdict_names_what_was_not_tried():
    assert "trained without the scaler: " in check_loop(right.second_optimizer_in_float32).verdict
    skipping = check_loop(lambda: train(*setup()[:2], GradScaler("cpu", 2.0**40)))
    assert skipping
    assert "as written, every step is skipped" in skipping.verdict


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
    factor = torch.full((8, 8), 1e-3, dtype=torch.float16)
    model[1].forward = lambda x: torch.zeros_like(factor).copy_(x) * factor
    train(model, optimizer, scaler)


def keeps_its_model(parts=[]):  # noqa: B006
    parts[:] = parts or setup()
    train(*parts)


def has_its_own_randomness(seeds=itertools.count()):  # noqa: B008
    torch.manual_seed(next(seeds))
    train(*setup())


def times(factor, count):
    return [(x * factor, y) for x, y in batches(count)]


@pytest.mark.parametrize(
    ("loop", "words"),
    [
        (lambda: None, "uses no enabled scaler: it never calls scale()"),
        (endless_with_no_scaler, "uses no enabled scaler: it never calls scale()"),
        (lambda: train(*setup()[:2], GradScaler("cpu", enabled=False)), 'write GradScaler("cpu")'),
        (lambda: train(*setup(), batches(2)), "too few steps: 2"),
        (lambda: train(*setup(lr=0)), "no weight ever moves"),
        (lambda: train(*setup(), times(torch.nan, 4)), "every step overflows even in float32"),
        (lambda: train(*setup(), times(1e6, 13)), "as written, every step is skipped"),
        (lambda: train(*setup()[:2], python_ref.GradScaler("cpu", hysteresis=7)), "hysteresis"),
        (raises_on_an_overflow, "(in the run with an overflow injected at step 2)"),
        (stops_at_an_overflow, "none moves a weight after the injected overflow"),
        (lambda: train(*setup(kind=torch.optim.SGD, lr=1e30)), "only one moves a weight"),
        (drops_the_scaled_loss, "injected at step 2 reached no optimizer"),
        (keeps_a_layer_in_float16, "gradients pass through float16"),
        (keeps_its_model, "not repeatable"),
        (has_its_own_randomness, "not repeatable"),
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


def state_of_torch():
    optimizers = sys.modules["torch.optim.optimizer"]
    owners = [torch.Tensor, torch.nn.Module, torch.optim.Optimizer, GradScaler]
    owners += [python_ref.GradScaler, torch.optim.lr_scheduler.LRScheduler]
    return (
        [dict(vars(owner)) for owner in owners],
        {name: value for name, value in vars(torch).items() if "autocast" in name},
        (
            dict(optimizers._global_optimizer_pre_hooks),
            dict(optimizers._global_optimizer_post_hooks),
        ),
        (torch.is_autocast_enabled("cpu"), torch.get_autocast_dtype("cpu")),
        (torch.autocast_increment_nesting(), torch.autocast_decrement_nesting()),
        (torch.get_num_threads(), torch.is_grad_enabled(), torch._C._len_torch_function_stack()),
        (torch.get_rng_state().tolist(), random.getstate(), numpy.random.get_state()[1].tolist()),
    )


# Run 1 is as written, 2 is in float32, and 6 follows a gradient.
@pytest.mark.parametrize(
    ("ending", "at_run"), [(None, 6), (ValueError, 1), (ValueError, 2), (KeyboardInterrupt, 6)]
)
def test_nothing_stays_changed_however_the_loop_ends(ending, at_run):
    inside, scaler = [], GradScaler("cpu", 512.0)

    def loop():
        inside.append(state_of_torch())
        if ending and len(inside) == at_run:
            half().__enter__()
            torch.set_grad_enabled(False)
            raise ending
        scaler.get_scale()
        faulty.clips_scaled_gradients()

    setup()  # torch patches itself for its first optimizer
    before = state_of_torch()
    with contextlib.suppress(CouldNotRun, KeyboardInterrupt):
        check_loop(loop)
    assert inside[at_run - 1] != before
    assert state_of_torch() == before
    assert scaler.get_scale() == 512
