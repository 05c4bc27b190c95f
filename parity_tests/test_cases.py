"""Every subject does what torch does in each named case. The cases are in cases/."""

import pytest

from parity_tests.cases import CASES


@pytest.mark.parametrize("case", CASES, ids=lambda case: case.name)
def test_case(case, check_case):
    check_case(case)
