"""`loop` says where the numbers go wrong, and leaves alone the loops in which they do not."""

import json
from functools import partial

import pytest
import torch

from parity_tests import check_loop
from parity_tests.loop.numbers.seen import Kind
from parity_tests.loop.numbers.wording import _FIXES
from tests.loop.loops import numbers as loops
from tests.loop.loops.parts import batches, setup, train
from tests.support import ROOT, amp_parity

long = pytest.mark.long
LOSS, GRADIENTS = "loss-is-not-finite", "gradients-are-not-finite"
EVALUATION = "evaluation-is-not-finite"
SKIPS, NO_GRADIENT = "too-many-steps-are-skipped", "weight-gets-no-gradient"


def only_fault(cause, loop, *arguments, **options):
    report = check_loop(partial(loop, *arguments), **options)
    assert [fault.cause for fault in report.faults] == [cause], report.text()
    assert report.exit_status == 1
    return report.faults[0]


def passing(loop, *arguments, **options):
    report = check_loop(partial(loop, *arguments), **options)
    assert report, report.text()
    return report


def is_at_the_mark(fault):
    return fault.quoted_line().endswith("# blamed")


@long
@pytest.mark.parametrize(
    ("function", "cause", "operator", "kind"),
    [
        (loops.product, LOSS, "mm", Kind.PRODUCT),
        (loops.squares, LOSS, "mul", Kind.SQUARES),
        (loops.exponential, LOSS, "exp", Kind.EXP),
        (loops.cast, LOSS, "_to_copy", Kind.CAST),
        (loops.mask_by_product, LOSS, "mul", Kind.MASK),
        (loops.mask_by_cast, LOSS, "_to_copy", Kind.MASK),
        (loops.eps_that_is_added, LOSS, "add", Kind.EPS),
        (loops.logarithm_of_an_underflow, LOSS, "sigmoid", Kind.UNDERFLOW),
        (loops.inside_a_checkpoint, LOSS, "mm", Kind.PRODUCT),
        (loops.logarithm_of_zero, GRADIENTS, "div", Kind.ZERO),
        (loops.root_of_a_lost_eps, GRADIENTS, "add", Kind.EPS),
    ],
)
def test_the_operator_is_named_with_its_line_and_its_fix(function, cause, operator, kind):
    fault = only_fault(cause, loops.through, function)
    assert f"It begins with {operator} in " in fault.seen
    assert "1 (Layer)" in fault.seen
    assert is_at_the_mark(fault)
    assert fault.fix == _FIXES[kind]


@pytest.mark.long
def test_infinities_that_are_absorbed_are_not_blamed_for_a_later_overflow():
    fault = only_fault(LOSS, loops.through, loops.after_harmless_infinities, 3)
    assert "mm in 1 (Layer), which gives inf in float16" in fault.seen
    assert float(fault.seen.rpartition(" ")[2].rstrip(".")) > 65504
    assert is_at_the_mark(fault)


@long
@pytest.mark.parametrize(
    "function",
    [
        *(loops.causal_mask, loops.lowest_mask, loops.large_mask),
        *(loops.absorbed_overflow, loops.harmless_eps),
    ],
)
def test_masks_and_what_is_absorbed_pass_and_take_no_room(function):
    assert 0 < max(passing(loops.through, function).room.values()) < 100


@long
def test_looking_at_operators_disturbs_no_unusual_one():
    passing(loops.through, loops.unusual_operators)
    fault = only_fault(LOSS, loops.through, lambda x: loops.product(loops.unusual_operators(x)))
    assert is_at_the_mark(fault)


def test_a_pass_says_how_much_room_is_left_even_between_modules():
    report = passing(loops.through, loops.hidden_scores, 3)
    assert report.room["1"] == 20000
    assert report.room.keys() >= {"0", "3"}
    assert "65,504 for 3.28 times the largest value, 20,000 in 1 (Layer)" in report.verdict


@long
def test_an_eps_that_spoils_every_second_loss_is_found():
    fault = only_fault(LOSS, loops.with_padding_in_every_second_batch, 1e-8)
    assert (fault.step, is_at_the_mark(fault), fault.fix) == (2, True, _FIXES[Kind.EPS])
    assert "clamp_min" in fault.seen
    assert "In float32, that value is 1e-08" in fault.seen
    passing(loops.with_padding_in_every_second_batch, 1e-3)


@long
def test_the_operator_is_named_if_only_a_later_rank_meets_it(tmp_path):
    script = ROOT / "tests/loop/loops/spoilt_rank.py"
    result = amp_parity("loop", "--ranks", 2, script, 300, cwd=tmp_path)
    assert (result.returncode, LOSS in result.stdout) == (1, True), result.stdout + result.stderr
    assert ("It begins with mm" in result.stdout, "# blamed" in result.stdout) == (True, True)
    assert amp_parity("loop", "--ranks", 2, script, 1, cwd=tmp_path).returncode == 0


@long
def test_the_casts_are_cudas():
    assert is_at_the_mark(only_fault(LOSS, loops.on_a_gpu, loops.product))
    passing(loops.on_a_gpu, loops.exponential)  # only CUDA computes exp in float32


@long
def test_an_overflow_in_backward_names_the_line_in_forward():
    fault = only_fault(GRADIENTS, loops.through, loops.backward_product, 13)
    assert "at a scale of 1," in fault.seen
    assert "mul in MulBackward0, in the backward pass of 1 (Layer)" in fault.seen
    assert is_at_the_mark(fault)


@long
@pytest.mark.parametrize("reaction", loops.REACTIONS)
def test_a_guard_does_not_hide_the_loss(reaction):
    fault = only_fault(LOSS, loops.guarded, loops.REACTIONS[reaction])
    assert (fault.step, is_at_the_mark(fault)) == (3, True)


@long
@pytest.mark.parametrize("count", [8, 10**9])
def test_nor_does_one_that_drops_every_batch(count):
    fault = only_fault(LOSS, loops.guarded, loops.REACTIONS["continue"], loops.product, count)
    assert (fault.step, is_at_the_mark(fault)) == (1, True)


@long
@pytest.mark.parametrize(
    ("reaction", "accumulated", "cause"),
    [
        (loops.REACTIONS["nan_to_num"], 1, LOSS),
        (lambda model, loss: loss.nan_to_num(1.0), 1, GRADIENTS),
        (loops.REACTIONS["constant"], 2, LOSS),
        (loops.REACTIONS["zero"], 2, LOSS),
    ],
)
def test_nor_does_covering_up_every_second_loss(reaction, accumulated, cause):
    loop = partial(loops.covering_up_every_second_loss, reaction, accumulated)
    fault = only_fault(cause, loop, 1e-8)
    assert (is_at_the_mark(fault), fault.fix) == (True, _FIXES[Kind.EPS])
    passing(loop, 1.0)


@long
@pytest.mark.parametrize(
    "options", [{}, {"steps_after": 2, "mode": torch.inference_mode}, {"mode": torch.enable_grad}]
)
def test_an_evaluation_that_only_16_bits_spoil_is_found(options):
    loop = partial(loops.evaluating, **options)
    fault = only_fault(EVALUATION, loop, loops.product)
    assert (fault.step, is_at_the_mark(fault), fault.fix) == (3, True, _FIXES[Kind.PRODUCT])
    assert "65,504" not in passing(loop, loops.product, allow=[EVALUATION]).verdict
    assert "65,504" in passing(loop, loops.causal_mask).verdict


@long
def test_an_evaluation_may_be_nan_in_float32_too():
    passing(loops.evaluating, lambda x: (-x.abs()).sqrt())
    passing(partial(loops.evaluating, torch.relu, factor=torch.nan))


@long
def test_a_guard_may_drop_a_batch_that_is_nan_in_float32_too():
    passing(loops.guarded, loops.REACTIONS["continue"], lambda x: x * torch.nan)


@pytest.mark.parametrize(
    ("loop", "step"),
    [
        (partial(loops.with_a_pass_without_gradients, {3}), 3),
        pytest.param(partial(loops.with_a_pass_without_gradients, {1, 2, 3, 4}), 1, marks=long),
        pytest.param(partial(loops.with_a_pass_without_gradients, {1}, norm=False), 1, marks=long),
        pytest.param(loops.with_such_a_pass_and_no_modules, 1, marks=long),
        pytest.param(partial(loops.with_tied_weights, True), 1, marks=long),
        pytest.param(partial(loops.with_a_second_path_to_the_loss, "stale"), 3, marks=long),
    ],
)
def test_a_pass_without_gradients_that_cuts_off_weights_is_named(loop, step):
    if not cached_casts_lose_their_gradients():
        passing(loop)
        return
    fault = only_fault(NO_GRADIENT, loop)
    assert (fault.step, is_at_the_mark(fault)) == (step, True)


def cached_casts_lose_their_gradients():
    """torch 2.13 has mended this."""
    layer, x = torch.nn.Linear(1, 1), torch.ones(1)
    with torch.autocast("cpu"):
        with torch.no_grad():
            layer(x)
        return not layer(x).requires_grad


@long
def test_a_pass_without_gradients_that_costs_the_loss_none_is_right():
    passing(loops.with_tied_weights, False)
    for way in ("uncached", "copy", "unused"):
        passing(loops.with_a_second_path_to_the_loss, way)


@long
def test_other_weights_without_a_gradient():
    passing(partial(loops.with_a_pass_without_gradients, {3}, clears=True))
    passing(loops.with_experts_that_are_routed_otherwise)
    fault = only_fault(NO_GRADIENT, loops.with_a_layer_that_only_float32_reaches)
    assert fault.tensor == "1.extra.weight"


@long
def test_a_run_may_skip_only_to_find_its_scale():
    report = passing(loops.with_a_scaler, 12, 2.0**22)
    assert (skipped := sum(point.skipped for point in report.history)) > 6
    assert f"{skipped} of 12 steps skipped as written" in report.verdict
    assert "skipped" not in passing(loops.with_a_scaler, 4, 16.0).verdict
    growing = passing(partial(loops.with_a_scaler, 12, 2.0**10, growth_interval=1)).history
    assert (growing[0].skipped, any(point.skipped for point in growing)) == (False, True)
    only_fault(SKIPS, partial(loops.with_a_scaler, 12, growth_factor=8.0, growth_interval=1))
    assert "has skipped all" in only_fault(SKIPS, loops.with_a_scaler, 4, 2.0**40).seen
    stopped = check_loop(partial(loops.with_a_scaler, 40, 2.0**40), steps=4)
    assert (stopped.exit_status, "Raise --steps" in stopped.verdict) == (2, True)


@long
def test_a_run_with_nan_in_half_of_its_data_skips_too_often():
    def loop():
        train(*setup(), [(x * [1, torch.nan][n % 2], y) for n, (x, y) in enumerate(batches(8))])

    assert "4 of 8 steps are skipped" in only_fault(SKIPS, loop).seen


@long
def test_gradients_that_underflow_are_traced_to_their_line():
    cause = "gradients-underflow"
    fault = only_fault(cause, loops.with_small_gradients, 3e-8, 1.0)
    assert (fault.tensor, is_at_the_mark(fault)) == ("0.weight", True)
    assert passing(loops.with_small_gradients, 3e-8, 1.0, allow=[cause]).allowed == [fault]
    passing(loops.with_small_gradients, 3e-8, 1024.0)
    passing(loops.with_small_gradients, 1e-14, 1024.0)  # Adam's eps would drown these anyway


def test_updates_that_vanish_in_bfloat16_weights_are_found():
    fault = only_fault("updates-vanish", loops.with_weights_in, torch.bfloat16, 1e-5)
    assert is_at_the_mark(fault)
    report = passing(loops.with_weights_in, torch.bfloat16, 1e-2)
    assert report.room
    assert "65,504" not in report.verdict


@long
@pytest.mark.parametrize("schedule", [lambda done: done / 1e4, lambda done: 1e-4])
def test_a_warm_up_is_no_vanishing_update(schedule):
    report = passing(loops.with_weights_in, torch.bfloat16, 1e-2, schedule)
    assert "too early to judge" in report.verdict


@long
def test_a_share_that_falls_too_slowly_is_judged_unless_a_branch_starts_at_zero():
    assert is_at_the_mark(only_fault("updates-vanish", loops.with_sgd_in_bfloat16, 3e-4, 1))
    assert "too early" not in passing(loops.with_sgd_in_bfloat16, 1e-2, 1).verdict
    assert "too early" in passing(loops.with_sgd_in_bfloat16, 3e-2, 0).verdict


@long
def test_another_optimizer_may_make_up_for_rounding():
    class Compensating(torch.optim.Adam):
        def step(self):
            super().step()

    loop = partial(loops.with_weights_in, torch.bfloat16, 1e-5, kind=Compensating)
    assert "not judged" in passing(loop).verdict


@long
def test_an_optimizers_eps_is_lost_in_float16_weights():
    report = check_loop(partial(loops.with_weights_in, torch.float16, 1e-2))
    (fault,) = (fault for fault in report.faults if fault.cause == LOSS)
    assert (fault.step, is_at_the_mark(fault), fault.fix) == (2, True, _FIXES[Kind.EPS])


@long
@pytest.mark.parametrize("model", ["google/flan-t5-small", "google-t5/t5-small"])
def test_flan_t5_overflows_in_float16_and_t5_does_not(model, transformers, tmp_path):
    (packages := tmp_path / "site-packages").symlink_to(transformers)
    script = ROOT / "tests/loop/loops/fine_tune_t5.py"
    flags = ["--json", tmp_path / "report.json"]
    result = amp_parity("loop", *flags, script, model, cwd=tmp_path, PYTHONPATH=packages)
    report = json.loads((tmp_path / "report.json").read_text())
    if "flan" in model:
        assert result.returncode == 1, result.stdout + result.stderr
        (fault,) = report["faults"]
        assert "mm in encoder.block." in fault["seen"]
        assert "DenseReluDense.wo (Linear)" in fault["seen"]
        assert "modeling_t5.py:" in fault["seen"]
        assert "loss = model(**batch).loss" in result.stdout
    else:
        assert result.returncode == 0, result.stdout + result.stderr
        assert 1000 < max(report["room"].values()) < 65504
