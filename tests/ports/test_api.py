"""`parity_tests.check`, as users call it from their own tests."""

import math
import re
import shutil
import sys

import pytest

import parity_tests
from parity_tests import Case, CouldNotRun, Expect, Port, check, iteration, ops
from parity_tests.ports.plan.selection import matches
from tests.support import ROOT, bare_port, run

NAN_AT_ONCE = [ops.NewScaler(init_scale=64), iteration(math.nan)]
EXAMPLE = ROOT / "examples/own_tests"


@pytest.mark.long
def test_from_a_folder_of_their_own_a_failure_prints_the_program_and_the_table(tmp_path):
    folder = shutil.copytree(EXAMPLE, tmp_path / "theirs")
    (folder / "my_port.py").write_text(
        "import python_ref\n"
        "def GradScaler(device, **settings):\n"
        "    return python_ref.GradScaler(device, **settings, hysteresis=2)\n"
    )
    result = run([sys.executable, "-P", "-m", "pytest", "-k", "third"], folder)
    assert result.returncode == 1
    for line in ("3  step()", "scale   2.0     4.0", "Seen in: nan-at-the-third-step"):
        assert line in result.stdout
    assert "parity_tests/" not in result.stdout
    assert {file.name for file in folder.glob(".amp*")} == set()


def test_the_manual_shows_the_example_and_names_the_whole_api():
    page = (ROOT / "docs/guide-scaler-and-autocast.md").read_text()
    assert (EXAMPLE / "test_my_port.py").read_text() in page
    assert [name for name in parity_tests.__all__ if not re.search(f"`{name}[`(.]", page)] == []
    assert all(getattr(parity_tests, name) for name in parity_tests.__all__)


def test_a_case_is_held_to_what_it_expects_even_where_torch_agrees(plant):
    assert plant(cases=[Case("right", NAN_AT_ONCE, Expect(skipped=True, scale=32, p=[1]))])
    report = plant(cases=[Case("wrong", NAN_AT_ONCE, Expect(skipped=False))])
    assert not report
    assert report.faults[0].table()[1] == ["skipped", "False", "True", "True"]
    with pytest.raises(AssertionError, match="differs from what wrong expects after call 5"):
        report.require_parity()


def test_a_case_that_the_port_cannot_run_is_no_pass():
    cases = [Case("runs", NAN_AT_ONCE), Case("does-not", ops.Enter())]
    report = check(Port.command(bare_port()), cases=cases)
    assert (report.exit_status, report.remarks) == (
        2,
        ["does-not needs what is not offered: autocast."],
    )


@pytest.mark.parametrize(
    ("script", "path"),
    [
        ([NAN_AT_ONCE, Expect(tracker=0)], "state.growth_tracker"),
        ([NAN_AT_ONCE, Expect(depth=0)], "autocast.depth"),
        ([ops.NewScaler(4.0), iteration(0.0), Expect(skipped=False)], "skipped"),
    ],
)
def test_an_expectation_that_only_torch_was_held_to_is_no_pass(script, path):
    report = check(Port.command(bare_port()), cases=[Case("blind", *script)])
    assert report.exit_status == 2
    assert f"blind expects {path}, which the port does not show." in report.text()


@pytest.mark.parametrize(
    ("expression", "is_selected"),
    [
        ("", True),
        ("FLOOR and not x", True),
        ("floor or x and y", True),
        ("(floor or x) and y", False),
    ],
)
def test_a_keyword_is_read_as_in_pytest(expression, is_selected):
    assert matches(expression, "scale-has-no-floor") == is_selected


def test_jobs_change_nothing_in_the_result():
    port = Port.command(bare_port("floors"))
    alone, spread = (check(port, keyword="floor or search", examples=3, jobs=n) for n in (1, 2))
    assert (spread.exit_status, spread.text()) == (1, alone.text())


def test_any_port_can_be_the_oracle():
    floored = Port.command(bare_port("floors"))
    check(floored, oracle=floored, examples=0).require_parity()
    report = check(Port.command(bare_port()), oracle=floored, keyword="floor")
    assert report.faults[0].rows[0].values[0] == "1.0"


@pytest.mark.parametrize(
    ("make", "error", "words"),
    [
        (lambda: Case("empty"), ValueError, "has no calls"),
        (lambda: Case("early", ops.Step()), ValueError, "call 1: step cannot come here"),
        (lambda: Case("first", Expect(scale=1)), ValueError, "comes after the call"),
        (lambda: Case("odd", ops.NewScaler("big")), ValueError, "init_scale"),
        (lambda: Expect(scael=1), TypeError, "one or more of"),
        (lambda: check(cases=[]), CouldNotRun, "there is no case"),
        (lambda: check(cases=[Case("a", NAN_AT_ONCE)] * 2), ValueError, "same name"),
        (lambda: check(keyword="a and"), CouldNotRun, "Cannot read -k"),
        (lambda: check(keyword="(a or b"), CouldNotRun, "Cannot read -k"),
        (lambda: check(keyword="a (b)"), CouldNotRun, "Cannot read -k"),
    ],
)
def test_a_mistake_is_named_at_once(make, error, words):
    with pytest.raises(error, match=words):
        make()
