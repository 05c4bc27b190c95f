"""Ops, cases, situations and rules fit together, so that none of them can be forgotten."""

from contextlib import closing
from typing import get_args

import pytest

from parity_tests.cases import CASES, cases_for
from parity_tests.cases.situation import MISUSE, OF_ANY_CALL, Situation
from parity_tests.ports.explain import rules
from parity_tests.ports.search.parts import drawing, parts
from parity_tests.ports.situations import situations
from parity_tests.ports.subjects.oracle import Oracle
from parity_tests.ports.subjects.port import Children, torch_itself
from parity_tests.protocol import ops
from parity_tests.protocol.features import Feature
from parity_tests.protocol.world import first_objection


@pytest.fixture(scope="module")
def children():
    with closing(Children()) as children:
        yield children


def reached(children, programs):
    oracle = Oracle(children.subjects(torch_itself(), "cpu", "oracle")[0], children.cache)
    answered = zip(programs, oracle.recall(programs), strict=True)
    return [set().union(*situations(*pair)) for pair in answered]


def test_each_case_reaches_what_it_is_about(children):
    programs = [case.program for case in cases_for()]
    for case, met in zip(cases_for(), reached(children, programs), strict=True):
        assert set(case.about) <= met | OF_ANY_CALL, case.name
        assert MISUSE.isdisjoint(met) == MISUSE.isdisjoint(case.about), case.name


def test_each_case_makes_sense():
    assert {name: first_objection(case.program) for name, case in CASES.items()} == dict.fromkeys(
        CASES
    )


def test_each_situation_has_its_case_and_can_be_named_as_a_cause():
    assert [s for s in Situation if CASES[s.value].about[0] is not s] == []
    suspects = {suspect for line in rules.UNUSUAL + rules.ORDINARY for suspect in line.suspects}
    # Taking a backward pass out of any program brings that one.
    assert set(Situation) - suspects == {Situation.STEP_WITHOUT_SCALING}


def test_each_op_is_in_a_case():
    used = {type(op) for case in CASES.values() for op in case.program}
    assert used == set(get_args(ops.Op))


def test_the_searches_draw_every_op_and_reach_every_situation(children):
    met = {*OF_ANY_CALL, Situation.GARBAGE_COLLECTION, Situation.LEAK}  # those two are too slow
    used = {ops.CollectGarbage, ops.CountMemory}
    with drawing(parts(), set(Feature), children.cache) as drawn:
        for programs in drawn:
            met = met.union(*reached(children, programs))
            used |= {type(op) for program in programs for op in program}
    assert met == set(Situation)
    assert used == set(get_args(ops.Op))
