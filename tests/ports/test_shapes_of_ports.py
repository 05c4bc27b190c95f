"""Ports that are only a schedule, have step and update as one call, or lack something."""

import os

import pytest

from parity_tests import Case, Expect, Port, check, iteration, ops
from parity_tests.cases import CASES
from parity_tests.processes import java_build
from tests.ports.planted.switch import FAULTS
from tests.ports.planted.trials import NOT_SLOW, causes, planting
from tests.support import ROOT, amp_parity, run


@pytest.fixture(scope="module")
def one_call():
    with planting(Port.python("tests.ports.one_call")) as plant:
        yield plant


@pytest.fixture(scope="module")
def schedule():
    with planting(Port.python("tests.ports.schedule")) as plant:
        yield plant


def fault_about(case):
    return next(fault.name for fault in FAULTS.values() if fault.case == fault.rule == case)


class TestOneCall:
    def test_a_right_port_passes_and_the_verdict_names_what_it_lacks(self, one_call):
        report = one_call(examples=8, keyword=NOT_SLOW)
        report.require_parity()
        assert "step and update as one call" in report.verdict
        assert {"sparse", "bfloat16", "manual-update"} <= set(report.not_offered)

    @pytest.mark.parametrize(
        "case", ["nan-skips-the-step", "scale-has-no-floor", "overflow-restarts-the-count"]
    )
    def test_a_fault_is_still_caught_and_named(self, one_call, case):
        assert causes(one_call(fault_about(case), cases=[CASES[case]])) == [case]

    def test_a_users_case_with_an_update_of_its_own_cannot_run(self, one_call):
        case = Case("twice", ops.NewScaler(4.0), iteration(0.25), ops.Update())
        assert one_call(cases=[case]).exit_status == 2


class TestSchedule:
    def test_a_users_case_can_expect_its_scale_but_no_skip(self, schedule):
        overflow = ops.NewScaler(4.0), iteration(float("inf"))
        schedule(cases=[Case("scale", overflow, Expect(scale=2))]).require_parity()
        assert schedule(cases=[Case("skip", overflow, Expect(skipped=True))]).exit_status == 2

    def test_a_right_one_passes_and_the_verdict_says_how_little_that_is(self, schedule):
        report = schedule(examples=8, keyword=NOT_SLOW)
        report.require_parity()
        assert "only its schedule" in report.verdict
        assert {o.status for o in report.outcomes if o.area == "gradients"} == {"left out"}

    def test_only_what_it_answers_is_counted(self, schedule):
        case = Case("one", ops.NewScaler(), iteration(float("nan")), Expect(scale=32768))
        report = schedule(cases=[case])
        assert (report.exit_status, report.compared) == (0, 2)

    @pytest.mark.parametrize("case", ["scale-has-no-floor", "overflow-restarts-the-count"])
    def test_a_fault_is_still_caught_and_named(self, schedule, case):
        assert causes(schedule(fault_about(case), cases=[CASES[case]])) == [case]

    def test_it_is_told_its_profile(self, schedule):
        assert "--profile megatron\n" in schedule("megatron", keyword="backs-off").text()


@pytest.mark.long
def test_a_java_port_can_be_a_schedule_with_fixed_factors(tmp_path):
    classpath = os.pathsep.join(java_build.classpath())
    built = run(["javac", "-cp", classpath, "-d", ".", ROOT / "tests/ports/Shapes.java"], tmp_path)
    assert built.returncode == 0, built.stderr
    with Port.java("Shapes", tmp_path) as port:
        check(port, profile="torch,min_scale=1", examples=3, keyword=NOT_SLOW).require_parity()
        assert "--profile torch,min_scale=1\n" in check(port, keyword="floor").text()


def test_a_constructor_that_does_not_fit_gets_the_signature(tmp_path):
    (tmp_path / "odd.py").write_text("class Schedule:\n    def __init__(self, start): ...")
    result = amp_parity("check", "--python", "odd", cwd=tmp_path)
    assert result.returncode == 2
    assert "Schedule(init_scale, growth_factor, backoff_factor, growth_interval)" in result.stderr
    assert "Traceback" not in result.stderr
