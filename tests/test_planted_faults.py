"""The suite catches each planted fault, and accuses no faithful port."""

from dataclasses import replace

import pytest

from parity_tests.cases import CASES
from parity_tests.cases.case import Expect
from parity_tests.cases.situation import MISUSE, Situation
from parity_tests.harness.bench import repaired
from parity_tests.harness.comparison import VIEWS
from parity_tests.harness.findings import faults_in
from parity_tests.harness.search import DEFAULT_EXAMPLES, parts
from tests.planted.switch import FAULTS
from tests.planted.trials import planting

BY_NAME = {case.name: case for case in CASES}
SHORT = [case for case in CASES if len(case.program) < 50 and "large" not in case.name]


@pytest.fixture(scope="module")
def plant():
    with planting() as plant:
        yield plant


def failing(judge, cases=SHORT):
    return [outcome for outcome in judge.check_cases(cases) if outcome.status == "failed"]


def searched(judge, search="scaler"):
    (part,) = (part for part in parts(40, seed=0) if part.search == search)
    return judge.search(part.name, part.batches(judge.offers))


@pytest.mark.parametrize("name", FAULTS)
def test_a_fault_fails_its_own_case(plant, name):
    (outcome,) = plant(name).check_cases([BY_NAME[FAULTS[name].case]])
    assert outcome.status == "failed"
    assert outcome.findings[0].rows


def test_the_port_that_they_are_planted_in_passes(plant):
    assert {outcome.status for outcome in plant("").check_cases(CASES)} == {"passed"}


def test_failures_with_one_cause_are_one_fault(plant):
    outcomes = failing(plant("misses NaN")) + failing(plant("first group only"))
    assert len(outcomes) > 3
    causes = [fault.shortest.cause for fault in faults_in(outcomes)]
    assert causes == ["nan-skips-the-step", "every-group-is-unscaled-once"]


def test_a_fault_that_shows_everywhere_fails_only_its_own_cases(plant):
    names = [outcome.name for outcome in failing(plant("zeroes skipped gradients"))]
    assert "skipped-gradients-are-kept" in names
    assert len(names) <= 3


def test_that_fault_buries_no_other_and_a_case_that_it_cuts_short_is_no_pass(plant):
    (outcome,) = plant("zeroes, and has one flag").check_cases([BY_NAME["skip-is-per-optimizer"]])
    assert [row.field for row in outcome.findings[0].rows] == ["scale", "state.growth_tracker"]
    cut_short = BY_NAME["second-step-after-a-skip"]
    assert plant("zeroes skipped gradients").check_cases([cut_short])[0].status == "left out"


def test_the_search_alone_finds_and_shrinks_a_fault_the_same_way_each_time(plant):
    outcome = searched(plant("overflow keeps the tracker"))
    assert "overflow-restarts-the-count" in [finding.cause for finding in outcome.findings]
    assert min(len(finding.calls) for finding in outcome.findings) <= 8
    assert searched(plant("overflow keeps the tracker")) == outcome


def test_known_failures_leave_the_search_but_a_new_fault_does_not(plant):
    known = {outcome.name: "on purpose" for outcome in failing(plant("floor at 1"))}
    assert searched(plant("floor at 1")).status == "failed"
    assert searched(plant("floor at 1", known_failures=known)).status == "passed"
    assert searched(plant("overflow keeps the tracker", known_failures=known)).status == "failed"


def test_level_core_leaves_out_misuse_in_cases_and_search(plant):
    assert searched(plant("takes a second step")).status == "failed"
    judge = plant("takes a second step", core_only=True)
    assert failing(judge) == []
    assert searched(judge).status == "passed"


def test_each_case_makes_sense_and_reaches_what_it_is_about(plant):
    assert len(BY_NAME) == len(CASES)
    assert {case.about[0] for case in CASES} == set(Situation)
    trials = plant("").lockstep.expect([case.program for case in CASES])
    for case, trial in zip(CASES, trials, strict=True):
        reached = set().union(*trial.situations)
        assert len(repaired(case.program)) == len(case.program), case.name
        assert set(case.about) <= reached | VIEWS.keys(), case.name
        assert MISUSE.isdisjoint(reached) == MISUSE.isdisjoint(case.about), case.name


def test_a_case_that_misstates_torch_does_not_pass(plant):
    case = BY_NAME["overflow-backs-off"]
    wrong = replace(case, expectations=[(0, Expect(scale=5))])
    assert plant("").check_cases([wrong])[0].status == "could not run"


def test_the_searches_reach_every_situation(plant):
    judge, reached = plant(""), {*VIEWS, Situation.GARBAGE_COLLECTION}  # too slow to draw
    for part in parts(DEFAULT_EXAMPLES, seed=0):
        if part.number <= 2:
            for batch in part.batches(judge.offers):
                for trial in judge.lockstep.expect(batch):
                    reached = reached.union(*trial.situations)
    assert reached == set(Situation)
