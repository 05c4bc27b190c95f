import math

import pytest

from parity_tests import Case, Expect, Port, check, iteration, ops


@pytest.fixture(scope="module")
def port():
    with Port.python("my_port") as port:  # its child processes serve the whole file
        yield port


def test_all_cases_and_a_short_search(port):
    check(port, examples=10).require_parity()


def test_nan_at_the_third_step(port):
    case = Case(
        "nan-at-the-third-step",
        ops.NewScaler(init_scale=64),
        iteration(0.25), Expect(scale=64),
        iteration(0.25), Expect(scale=64),
        iteration(math.nan), Expect(skipped=True, scale=32),
    )  # fmt: skip
    check(port, cases=[case]).require_parity()
