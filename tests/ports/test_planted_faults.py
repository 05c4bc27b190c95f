"""The suite catches each planted fault, names its rule, and accuses no faithful port."""

import pytest

from parity_tests import Case, Expect, Port, check
from parity_tests.cases import CASES
from parity_tests.cases.case import case
from tests.ports.planted.from_the_field import CASTS_ARGUMENTS
from tests.ports.planted.pairs import PAIRS
from tests.ports.planted.switch import FAULTS
from tests.ports.planted.trials import NOT_SLOW, SHORT, causes, planting, searched
from tests.support import ROOT

PORT = "tests.ports.planted.switch"


@pytest.mark.parametrize("name", FAULTS)
def test_a_fault_fails_its_own_case_and_prints_its_rule(plant, leak_rounds, monkeypatch, name):
    # How short the programs get is for seed_table.py to show.
    monkeypatch.setattr("parity_tests.ports.explain.shrink._BUDGET", 50)
    fault = FAULTS[name]
    report = plant(name, cases=[CASES[fault.case]])
    assert {outcome.name: outcome.status for outcome in report.outcomes}[fault.case] == "failed"
    assert fault.case in causes(report)
    assert f"rule: {CASES[fault.case].rule}" in report.text()
    assert all(line.partition(": ")[2].startswith(f"{PORT} ") for line in report.summaries)


@pytest.mark.long
def test_a_wrong_default_interval_shows_without_a_saved_state(tmp_path, monkeypatch):
    (tmp_path / "stateless.py").write_text(
        "from tests.ports.minimal import GradScaler as Minimal\n"
        "from functools import partial\n"
        "GradScaler = partial(Minimal, growth_interval=1000)\n"
    )
    monkeypatch.setenv("PYTHONPATH", f"{tmp_path}:{ROOT}")
    assert causes(check(Port.python("stateless"), keyword="default")) == [
        "default-interval-is-counted-out"
    ]


@pytest.mark.long
def test_a_step_that_takes_arguments_must_hand_them_on():
    with planting() as plant:
        report = plant("drops step's arguments", cases=[CASES["finite-step-is-taken"]])
    assert "did not hand step's arguments on" in report.text()


def test_the_port_that_they_are_planted_in_passes(plant):
    outcomes = plant(examples=0).outcomes
    others = {outcome.area for outcome in outcomes if outcome.status != "passed"}
    assert others == {"later torch", "python calls"}  # It lacks some of Python's conventions.
    assert {outcome.status for outcome in outcomes} == {"passed", "left out"}


@pytest.mark.long
def test_a_function_mode_that_changes_nothing_passes(plant):
    """Some of torch's layers take another path under any such mode."""
    assert plant("watches through a function mode", examples=0)


@pytest.mark.long
@pytest.mark.parametrize(
    ("name", "cause"),
    [
        ("a default scale of 2e16", "defaults"),
        ("ceiling at twice the first scale", "scale-grows-at-the-interval"),
        ("fills missing gradients with zeros", "missing-gradient-is-passed-over"),
    ],
)
def test_a_fault_that_many_cases_meet_is_first_named_by_a_fitting_one(plant, name, cause):
    assert causes(plant(name, examples=0, keyword=NOT_SLOW))[0] == cause


@pytest.mark.long
def test_a_decorator_that_casts_is_named():
    with planting() as plant:
        report = plant(CASTS_ARGUMENTS.name, keyword="decorat or run-on-another", examples=0)
    assert causes(report) == [CASTS_ARGUMENTS.case]


@pytest.mark.parametrize("pair", PAIRS, ids=" and ".join)
def test_two_unrelated_faults_both_show(plant, pair):
    named = [FAULTS[name].case for name in pair]
    assert set(causes(plant(*pair, cases=[CASES[name] for name in named]))) == set(named)


def test_one_case_that_meets_two_faults_lends_its_rule_only_to_its_own(plant):
    report = plant("floor at 1", "zeroes skipped gradients", cases=[CASES["scale-has-no-floor"]])
    assert causes(report) == ["scale-has-no-floor", "skipped-gradients-are-kept"]


@pytest.mark.parametrize(
    ("name", "echo"),
    [
        ("ignores the backoff factor", "every-loss-of-a-list-is-scaled"),
        ("dtype is not restored", "common-layers-by-value"),
        ("dtype is not restored", "given-output-is-written"),
    ],
)
def test_a_script_or_a_sample_lends_no_rule_to_a_fault_that_it_only_meets(plant, name, echo):
    own = FAULTS[name].case
    (fault,) = plant(name, cases=[CASES[own], CASES[echo]]).faults
    assert (fault.cause, set(fault.seen_in)) == (own, {own, echo})


def test_the_dtype_of_another_device_does_not_outlive_its_program(plant, tmp_path):
    name, cases = "dtype is not restored", [CASES["other-devices-leave-the-cpu-alone"]]
    plant(name, cases=cases).pinned.write(known := tmp_path / "known.txt")
    assert "xpu_is_restored" in known.read_text()
    assert plant(name, cases=cases, known=known)


def test_causes_come_first_and_the_most_harmful_first(plant):
    report = plant("takes a second step", "floor at 1", "misses NaN", cases=SHORT)
    assert report.text().startswith(
        f"1. Wrong weights at step(): {PORT} has parameters.p = nan, and should have 1.0. "
        "torch's rule: NaN is an overflow like inf.\n"
        f"2. Wrong scale at update(): {PORT} has scale = 1.0, and should have 0.5. "
        "torch's rule: The scale has no lower bound.\n"
        f"3. Rejected by one side at step(): {PORT} accepts the call, and should reject it. "
        "torch's rule: A second step of one optimizer is rejected, and the scaler stays usable.\n\n"
    )


def test_a_profiles_rule_is_not_called_torchs(plant):
    report = plant(profile="torch,min_scale=1", keyword="floor", examples=0)
    assert "should have 1.0. The rule of the profile torch,min_scale=1: " in report.summaries[0]
    assert "torch's rule" not in report.text()


def test_a_fault_that_shows_everywhere_is_masked_nowhere(plant):
    report = plant("renames saved keys", keyword="load")
    assert {outcome.status for outcome in report.outcomes} == {"failed", "passed"}
    assert report.exit_status == 1
    assert f"{PORT} has no state." in report.summaries[0]


@pytest.mark.long
def test_the_search_alone_finds_and_shrinks_a_fault_the_same_way_each_time(plant):
    report = searched(plant, "overflow keeps the tracker")
    assert report.exit_status == 1
    assert min(len(fault.program) for fault in report.faults) <= 8
    assert searched(plant, "overflow keeps the tracker").text() == report.text()


@pytest.mark.long
def test_level_core_leaves_out_misuse_in_cases_and_search(plant):
    assert searched(plant, "takes a second step").exit_status == 1
    report = searched(plant, "takes a second step", cases=SHORT, level="core")
    assert "core rules only" in report.verdict
    report.require_parity()


def test_a_case_of_ours_that_misstates_torch_does_not_pass(plant):
    script = CASES["overflow-backs-off"].program, Expect(scale=5)
    assert plant(cases=[case("wrong", "", *script)]).exit_status == 2
    assert plant(cases=[Case("wrong", *script)]).exit_status == 1
