"""Leaks in Python and `--command` ports. tests/ports/test_java_faults.py has Java's."""

import pytest

from parity_tests import Port, check
from parity_tests.cases import CASES
from tests.support import bare_port

LEAK = [CASES["memory-does-not-grow"]]


@pytest.mark.parametrize(
    ("name", "words"),
    [
        ("keeps each loss", "tensors: 1 in each scale()"),
        ("sums the losses, graphs and all", "graph nodes: 6 in each scale()"),
        ("keeps the skipped gradients", "tensors: 1 in each skipped step()"),
        ("keeps a tensor for each region", "tensors: 1 in each region"),
    ],
)
def test_a_leak_is_given_with_its_rate_and_its_call(plant, leak_rounds, name, words):
    (fault,) = plant(name, cases=LEAK).faults
    assert fault.headline == f"tests.ports.planted.switch leaks {words}"


@pytest.mark.long
def test_a_bounded_cache_is_no_leak(plant):
    plant("keeps the last 500 losses", cases=LEAK).require_parity()


def test_a_command_can_offer_its_own_count_and_a_leak_can_be_pinned(leak_rounds):
    check(Port.command(bare_port("counts")), cases=LEAK).require_parity()
    leaking = Port.command(bare_port("counts", "leaks"))
    report = check(leaking, cases=LEAK)
    assert report.summaries == ["Leak: <b>bare</b> leaks handles: 1 in each update()"]
    check(leaking, cases=LEAK, known=report.pinned).require_parity()
    for more in ("leaks", "hoards"):
        worse = Port.command(bare_port("counts", "leaks", more))
        assert check(worse, cases=LEAK, known=report.pinned).exit_status == 1


def test_a_port_that_offers_to_count_and_does_not_is_no_pass():
    assert check(Port.command(bare_port("counts", "mute")), cases=LEAK).exit_status != 0
