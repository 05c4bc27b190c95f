"""These are properties of the profiles' schedules."""

import math

from hypothesis import strategies as st

from parity_tests.test_reference import for_all
from python_ref.state.floats import FLOAT32_MAX, float32
from python_ref.state.scaler import Scaler
from python_ref.state.schedules import PROFILES, DeepSpeed, Flax, Jmp, Keras, Megatron, Torch

profiles = st.sampled_from([kind() for kind in PROFILES.values()])
histories = st.lists(st.booleans(), max_size=40)
intervals, budgets = st.integers(1, 5), st.integers(1, 4)


def scales(profile, history, interval=2000, start=1024.0):
    """Returns the first, and then the one after each update. True is an overflow."""
    scaler = Scaler(start, growth_interval=interval, profile=profile).validated()
    return [start, *((scaler := scaler.after(is_overflow)).scale for is_overflow in history)]


@for_all(profiles, histories, intervals)
def test_only_an_overflow_lowers_the_scale_and_never_below_the_floor(profile, history, interval):
    seen = scales(profile, history, interval, start=4.0)
    for before, after, is_overflow in zip(seen, seen[1:], history, strict=False):
        assert after in (before, before / 2 if is_overflow else before * 2)
        assert after >= profile.min_scale


@for_all(profiles, intervals)
def test_growth_is_on_time_but_deepspeed_is_late_once_and_flax_every_time(profile, interval):
    first, second = {DeepSpeed: (1, 1), Flax: (1, 2)}.get(type(profile), (0, 0))
    seen = scales(profile, [False] * 12, interval)
    assert (seen.index(2048), seen.index(4096)) == (interval + first, 2 * interval + second)


@for_all(st.sampled_from([Megatron, DeepSpeed]), budgets, st.lists(st.booleans(), max_size=10))
def test_a_budget_forgives_so_many_overflows_however_far_apart(kind, budget, history):
    halvings = max(0, sum(history) - budget + 1)
    assert scales(kind(hysteresis=budget), history)[-1] == 1024 / 2**halvings


@for_all(budgets, histories)
def test_consecutive_hysteresis_is_that_of_our_guard(budget, history):
    ours = Torch(min_scale=1, hysteresis=budget)
    assert scales(DeepSpeed(1, budget, True), history) == scales(ours, history)


@for_all(budgets)
def test_deepspeed_gives_up_at_its_floor_only_once_the_budget_is_spent(budget):
    scaler = Scaler(1.0, profile=DeepSpeed(hysteresis=budget, raise_error_at_min_scale=True))
    given_up = [(scaler := scaler.after(True)).has_given_up for _ in range(budget)]
    assert given_up == [False] * (budget - 1) + [True]


@for_all(intervals)
def test_flax_does_not_grow_once_it_is_past_its_interval(interval):
    scaler = Scaler(4.0, growth_interval=interval, tracker=interval + 1, profile=Flax())
    assert scaler.after(False).scale == 4


@for_all(histories, intervals)
def test_without_their_extras_three_profiles_are_torch(history, interval):
    for profile in (Keras(), Jmp(min_scale=0), Megatron(min_scale=0, hysteresis=1)):
        assert scales(profile, history, interval) == scales(Torch(), history, interval)


def test_each_has_its_own_way_at_the_end_of_float32():
    ends = {name: scales(kind(), [False] * 2, 1, 2.0**127)[-1] for name, kind in PROFILES.items()}
    assert ends == {
        "torch": 2.0**127,
        "jmp": 2.0**127,
        "flax": FLOAT32_MAX,
        "deepspeed": 2.0**128,
        "megatron": math.inf,
        "keras": math.inf,
    }


@for_all(profiles, st.floats(1, 1e6))
def test_only_deepspeed_keeps_a_double(profile, start):
    kept = start if isinstance(profile, DeepSpeed) else float32(start)
    assert scales(profile, [False], start=start)[-1] == kept
