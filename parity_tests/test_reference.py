"""These are properties of the specification alone, with no torch in sight."""

import math
from dataclasses import replace

import pytest
from hypothesis import assume, given, settings
from hypothesis import strategies as st

from python_ref.state.autocast import Autocast, Mode
from python_ref.state.floats import float32
from python_ref.state.scaler import Found, Scaler, Stage
from python_ref.state.schedules import Torch

scalers = st.builds(
    Scaler,
    scale=st.floats(2.0**-149, 2.0**127, width=32) | st.sampled_from([1.0, 2.0**127]),
    growth_factor=st.floats(1, 100, exclude_min=True),
    backoff_factor=st.floats(0, 1, exclude_max=True),
    growth_interval=st.integers(1, 5),
).map(Scaler.start)
findings = st.sampled_from([Found.FINITE, Found.OVERFLOW])
histories = st.lists(findings, max_size=12)
regions = st.tuples(
    st.sampled_from(["cpu", "cuda"]),
    st.sampled_from([None, "float16", "bfloat16", "float32"]),
    st.booleans(),
    st.sampled_from([None, True, False]),
)
nests = st.lists(regions, min_size=1, max_size=8)


def for_all(*strategies):
    """Makes a property of a test, with the same examples in every run."""
    seeded = settings(derandomize=True, database=None, deadline=None, max_examples=60)
    return lambda test: seeded(given(*strategies)(test))


def stepped(scaler, *found):
    for optimizer, finding in enumerate(found):
        scaler = scaler.unscaled(optimizer, finding).stepped(optimizer)
    return scaler


def after(scaler, history):
    for finding in history:
        scaler = stepped(scaler, finding).update()
    return scaler


def entered(nest):
    state, outsides = Autocast(), []
    for arguments in nest:
        state, outside = state.enter(state.region(*arguments))
        outsides.append(outside)
    return state, outsides


@for_all(scalers, histories)
def test_the_tracker_counts_clean_updates_since_the_last_overflow_or_growth(scaler, history):
    clean = [*reversed(history), Found.OVERFLOW].index(Found.OVERFLOW)
    assert after(scaler, history).tracker == clean % scaler.growth_interval


@for_all(scalers, histories)
def test_only_an_overflow_lowers_the_scale_and_it_stays_a_finite_float32(scaler, history):
    scaler = after(scaler, history)
    lower, higher = (after(scaler, [found]).scale for found in (Found.OVERFLOW, Found.FINITE))
    assert float32(lower) == lower <= scaler.scale <= higher == float32(higher) < math.inf


@for_all(st.integers(-149, 127))
def test_enough_overflows_take_any_scale_to_zero(exponent):
    last = after(Scaler(2.0**exponent).start(), [Found.OVERFLOW] * (exponent + 149))
    assert last.scale > 0
    assert after(last, [Found.OVERFLOW]).scale == 0


@for_all(scalers, st.lists(findings, min_size=1, max_size=4))
def test_each_optimizer_skips_by_itself_and_the_worst_decides_the_update(scaler, found):
    together = stepped(scaler, *found)
    assert [together.takes_step(i) for i in range(len(found))] == [f is Found.FINITE for f in found]
    worst = Found.OVERFLOW if Found.OVERFLOW in found else Found.FINITE
    assert together.update() == after(scaler, [worst])


@for_all(scalers, findings)
def test_an_optimizer_steps_once_between_updates(scaler, finding):
    with pytest.raises(RuntimeError, match="Call update"):
        stepped(scaler, finding).stepped(0)
    with pytest.raises(RuntimeError, match="unscaled already"):
        stepped(scaler, finding).unscaled(0, finding)
    assert after(scaler, [finding]).progress(0).stage is Stage.READY


@for_all(scalers, histories, findings)
def test_a_manual_update_keeps_the_tracker_and_forgets_the_iteration(scaler, history, finding):
    scaler = after(scaler, history)
    updated = stepped(scaler, finding).update_to(8.0)
    assert updated == replace(scaler, scale=8.0, skips=after(scaler, [finding]).skips)


@for_all(scalers, histories, histories)
def test_a_resumed_scaler_is_the_one_that_never_stopped(scaler, first, second):
    resumed = Scaler().load(after(scaler, first).save()).start()
    assert after(resumed, second).save() == after(scaler, first + second).save()


@for_all(scalers)
def test_a_disabled_scaler_never_changes(scaler):
    disabled = replace(scaler, enabled=False).validated()
    assert disabled.update() == disabled.update_to(2.0) == disabled.load(scaler.save()) == disabled
    assert (disabled.scale, disabled.save()) == (1, {})


@for_all(scalers, st.lists(findings, max_size=40))
def test_guards_keep_the_scale_between_the_bounds(scaler, history):
    lowest, highest = float32(scaler.scale / 8), float32(scaler.scale * 1.5)
    guarded = replace(scaler, profile=Torch(lowest, highest)).validated()
    assert lowest <= after(guarded, history).scale <= highest


@for_all(scalers, histories)
def test_bounds_that_are_never_met_change_nothing(scaler, history):
    guarded = replace(scaler, profile=Torch(min_scale=-1.0))
    assert after(guarded, history).save() == after(scaler, history).save()


@for_all(st.integers(1, 5), st.integers(0, 8))
def test_hysteresis_forgives_the_first_overflows_of_a_row(hysteresis, row):
    scaler = Scaler(1024.0, profile=Torch(hysteresis=hysteresis)).start()
    rows = [*[Found.OVERFLOW] * row, Found.FINITE] * 2
    assert after(scaler, rows).scale == 1024 / 4 ** max(0, row - hysteresis + 1)


@for_all(scalers, histories, st.integers(1, 4))
def test_skips_are_counted_and_a_long_row_of_them_is_a_collapse(scaler, history, most):
    ended = after(replace(scaler, profile=Torch(max_consecutive_skips=most)), history)
    row = [*reversed(history), Found.FINITE].index(Found.FINITE)
    assert ended.skips == (history.count(Found.OVERFLOW), row)
    assert ended.has_given_up == (row >= most)


@for_all(nests)
def test_each_exit_restores_what_its_entry_found_and_only_the_last_clears_the_cache(nest):
    state, outsides = entered(nest)
    for depth in reversed(range(len(nest))):
        state, clears_cache = state.leave(outsides[depth])
        assert state == entered(nest[:depth])[0]
        assert (state.depth, clears_cache) == (depth, depth == 0)


def test_autocast_starts_off_and_a_plain_region_is_on_except_on_cuda():
    start = Autocast()
    assert start == Autocast(
        {"cpu": Mode(False, "bfloat16"), "cuda": Mode(False, "float16")}, True, 0
    )
    assert [start.region(device).mode.enabled for device in ("cpu", "cuda")] == [True, False]


@for_all(nests)
def test_what_is_not_given_is_inherited(nest):
    outer, inner = entered(nest)[0], entered([*nest, ("cpu", None, True, None)])[0]
    assert inner.modes["cpu"].dtype == outer.modes["cpu"].dtype
    assert inner.cache_enabled == outer.cache_enabled


@for_all(nests, regions)
def test_a_region_leaves_the_other_device_alone(nest, region):
    other = "cuda" if region[0] == "cpu" else "cpu"
    assert entered([*nest, region])[0].modes[other] == entered(nest)[0].modes[other]


@for_all(nests)
def test_autocast_is_on_only_in_a_low_precision(nest):
    mode = entered(nest)[0].modes["cpu"]
    assume(mode.enabled)
    assert mode.dtype in ("float16", "bfloat16")
