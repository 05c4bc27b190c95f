"""The Java port frees what it creates. The count of live pointers is read around each step."""

import pytest

from parity_tests.subjects import launches
from parity_tests.subjects.job import start_job


@pytest.fixture(scope="module")
def runs():
    command = launches.adapter("probes.java", "", *launches.jvm_options())  # on Maven's natives
    with start_job("The Java probe", command) as job:
        return job.call("leaks")


def test_the_pointer_count_does_not_move_in_2000_steps_with_skips(runs):
    assert runs["scoped"]["changes"] == [0] * 2000
    assert 100 < runs["scoped"]["skips"] < 1900


def test_without_the_scope_the_count_grows(runs):
    changes = runs["unscoped"]["changes"]
    assert sum(change > 0 for change in changes) > 0.9 * len(changes)
