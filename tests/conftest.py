import pytest

from tests.planted.trials import planting


@pytest.fixture(scope="session")
def plant():
    with planting() as plant:
        yield plant
