"""The reference's guards, skip reports and fused steps. GuardsTest.java has the same."""

import contextlib
import copy
import math

import pytest
import torch

import python_ref

INF = math.inf


class Optimizer:
    """Not torch's, which takes seconds to import."""

    def __init__(self, model):
        self.param_groups = [{"params": list(model.parameters())}]

    def step(self):
        self.given = [getattr(self, name, None) for name in ("grad_scale", "found_inf")]


class Run:
    def __init__(self, **settings):
        self.scaler = python_ref.GradScaler("cpu", 8.0, growth_interval=1, **settings)
        self.model = torch.nn.ParameterDict({"w": torch.ones(1), "idle": torch.ones(1)})
        self.optimizer = Optimizer(self.model)

    def backward(self, gradient):
        self.model.zero_grad()
        self.scaler.scale(self.model["w"].sum() * gradient).backward()

    def step(self, gradient):
        self.backward(gradient)
        self.scaler.step(self.optimizer)

    def scales(self, *gradients):
        scales = []
        for gradient in gradients:
            self.step(gradient)
            self.scaler.update()
            scales.append(self.scaler.get_scale())
        return scales


def test_bounds_stop_a_move_but_never_start_one():
    run = Run(min_scale=3.1, max_scale=20.1)
    lowest, highest = torch.tensor([3.1, 20.1]).tolist()
    assert run.scales(1, 1, 1, INF, INF, INF, INF) == [
        16,
        highest,
        highest,
        highest / 2,
        highest / 4,
        lowest,
        lowest,
    ]
    run.scaler.update(1.0)
    assert run.scales(INF, 1) == [1, 2]
    run.scaler.update(100.0)
    assert run.scales(1, INF) == [100, 50]


def test_hysteresis_forgives_the_first_overflow_of_each_row():
    assert Run(hysteresis=2).scales(INF, INF, INF, 1, INF) == [8, 4, 2, 4, 4]


def test_too_many_skips_raise_once_the_update_is_complete():
    run = Run(max_consecutive_skips=2)
    with pytest.raises(python_ref.TooManySkipsError, match="2 steps in a row"):
        run.scales(INF, 1, INF, INF)
    assert (run.scaler.get_scale(), run.scaler.skips()) == (2, (3, 2))
    run.scaler.update(2.0)
    assert run.scales(1) == [4]


def test_the_guard_raises_before_the_scale_is_too_small_and_says_how_to_go_on():
    run = Run()
    with pytest.raises(python_ref.TooManySkipsError, match=r"27 steps in a row.*guarded=False"):
        run.scales(*[INF] * 27)
    assert run.scaler.get_scale() == 2**-23
    with pytest.raises(python_ref.TooManySkipsError, match="leave the range"):
        run.scaler.update(0.0)
    assert Run(guarded=False).scales(*[INF] * 28)[-1] == 2**-25


@pytest.mark.parametrize("is_fused", [False, True])
def test_the_guard_skips_a_step_whose_gradients_overflow_only_when_unscaled(is_fused):
    for guarded in (True, False):
        run = Run(guarded=guarded)
        run.optimizer._step_supports_amp_scaling = is_fused
        run.backward(1)
        run.scaler.update(0.5)
        run.model["w"].grad.fill_(3e38)
        run.scaler.step(run.optimizer)
        assert run.scaler.was_skipped(run.optimizer) == guarded
        if is_fused:
            assert run.optimizer.given == [0.5, guarded]
        else:
            assert hasattr(run.optimizer, "given") != guarded
        stop = pytest.raises(python_ref.TooManySkipsError, match="would have ruined")
        with stop if guarded else contextlib.nullcontext():
            run.scaler.update()


def test_fused_sgd_that_skips_its_first_step_trains_on_no_uninitialised_velocity(monkeypatch):
    monkeypatch.setattr(torch, "empty_like", lambda like: torch.full_like(like, math.nan))
    for guarded, weight in [(True, 1 - 0.5 - 0.75), (False, math.nan)]:
        run = Run(guarded=guarded)
        run.optimizer = torch.optim.SGD(run.model.parameters(), 0.5, 0.5, fused=True)
        run.scales(INF, 1, INF, 1)
        assert repr(run.model["w"].item()) == repr(weight)


def test_skips_are_reported_counted_and_restored():
    run = Run()
    run.step(INF)
    assert run.scaler.overflowed_parameters(run.model) == ["w"]
    run.scaler.update(8.0)
    assert (run.scaler.was_skipped(run.optimizer), run.scaler.skips()) == (True, (1, 1))
    assert not copy.deepcopy(run.scaler).was_skipped(run.optimizer)
    run.scaler.load_skips((5, 3))
    run.scales(1)
    assert (run.scaler.was_skipped(run.optimizer), run.scaler.skips()) == (False, (5, 0))
    assert run.scaler.overflowed_parameters(run.model) == []
    disabled = Run(enabled=False).scaler
    disabled.load_skips((5, 3))
    assert disabled.skips() == (0, 0)


def test_a_fused_optimizer_is_handed_the_scale_and_the_flag():
    run = Run()
    run.optimizer._step_supports_amp_scaling = True
    with pytest.raises(AssertionError, match="before any scaled loss"):
        run.scaler.step(run.optimizer)
    run.step(INF)
    assert run.optimizer.given == [8, 1]
    with pytest.raises(AssertionError, match="mid-iteration"):
        copy.copy(run.scaler)
    run.scaler.update()
    run.step(1)
    assert (run.optimizer.given, run.model["w"].grad, vars(run.optimizer).get("found_inf")) == (
        [4, 0],
        4,
        None,
    )
    run.scaler.update()
    run.backward(INF)
    run.scaler.unscale_(run.optimizer)
    run.model.zero_grad()
    run.scaler.step(run.optimizer)
    assert run.optimizer.given == [None, 1]


def test_guards_must_make_sense():
    python_ref.GradScaler("cpu", 0.1, min_scale=0.1, max_scale=0.1)
    python_ref.GradScaler("cpu", 0.7, min_scale=0.7, max_scale=0.7)
    Run(min_scale=8.0, max_scale=8.0, hysteresis=1, max_consecutive_skips=1)
    for guards in (
        {"min_scale": 9},
        {"max_scale": 7},
        {"min_scale": math.nan},
        {"hysteresis": 0},
        {"max_consecutive_skips": 0},
    ):
        with pytest.raises(ValueError, match="must"):
            Run(**guards)
