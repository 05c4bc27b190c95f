"""The reference and Java do what torch does in each named case. The cases are in cases/."""

import pytest

from parity_tests.cases import CASES


@pytest.mark.parametrize("case", CASES.values(), ids=CASES)
def test_case(case, require_parity):
    require_parity(case)
