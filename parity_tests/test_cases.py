"""The reference and Java do what torch does in each named case. The cases are in cases/."""

import pytest

from parity_tests.cases import cases_for


@pytest.mark.parametrize("case", cases_for(), ids=lambda case: case.name)
def test_case(case, require_parity):
    require_parity(case)
