import os

import pytest

from tests.ports.planted.trials import planting
from tests.support import ROOT, installed_apart

# Our models are tiny, so a second thread of libtorch's would only spin.
os.environ.setdefault("OMP_NUM_THREADS", "1")

FIXTURES_THAT_DOWNLOAD = {"flax_python", "frameworks", "packages", "transformers"}


def pytest_itemcollected(item):
    if not FIXTURES_THAT_DOWNLOAD.isdisjoint(item.fixturenames):
        item.add_marker("downloads")


@pytest.fixture(scope="session")
def plant():
    with planting() as plant:
        yield plant


@pytest.fixture
def leak_rounds(monkeypatch, request):
    """A planted leak is plain at once. The whole length is for telling it from a cache."""
    if not request.node.get_closest_marker("long"):
        monkeypatch.setattr("parity_tests.cases.memory.ROUNDS", (4,))


@pytest.fixture(scope="session")
def transformers(tmp_path_factory):
    """The folder that it is installed in."""
    return installed_apart(ROOT / "examples/fine_tuning/requirements.txt", tmp_path_factory)
