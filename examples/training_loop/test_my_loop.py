from my_loop import train

from parity_tests import check_loop


def test_the_loop_keeps_the_laws():
    check_loop(train).require_parity()
