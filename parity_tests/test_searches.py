"""The reference and Java do what torch does in random programs. The machines are in search/."""

import pytest

from parity_tests.ports.search.parts import parts


@pytest.mark.parametrize("part", parts(), ids=lambda part: part.name)
def test_search(part, require_parity):
    require_parity(part)
