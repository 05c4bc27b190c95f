import os
import sys
from contextlib import closing
from pathlib import Path

import pytest

from parity_tests.ports.subjects.port import Children
from tests.ports.planted.trials import planting
from tests.support import ROOT, installed_apart, run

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


def install_without_dependencies(folder, *pinned):
    """Among those is torch, of which a second copy would take gigabytes."""
    install = [Path(sys.executable).with_name("uv"), "pip", "install", "--python", sys.executable]
    result = run([*install, "--target", folder, "--no-deps", *pinned], ROOT)
    assert result.returncode == 0, result.stderr


@pytest.fixture(scope="session")
def transformers(tmp_path_factory):
    """The folder that it is installed in, with peft."""
    folder = installed_apart(ROOT / "examples/fine_tuning/requirements.txt", tmp_path_factory)
    install_without_dependencies(folder, "peft==0.22.0", "accelerate==1.16.0")
    return folder


@pytest.fixture(scope="session")
def frameworks(tmp_path_factory):
    """A PYTHONPATH that adds them to our own torch."""
    folder = tmp_path_factory.mktemp("frameworks") / "site-packages"
    install_without_dependencies(folder, "-r", ROOT / "tests/loop/loops/frameworks.txt")
    return f"{ROOT}:{folder}"


@pytest.fixture(scope="session")
def shared_children():
    with closing(Children()) as children:
        children.cache  # noqa: B018 (it takes its fingerprint now)
        yield children


@pytest.fixture(autouse=True)
def one_oracle(shared_children, monkeypatch):
    """Each check would otherwise start its own torch, and take the cache's fingerprint anew."""
    subjects = Children.subjects

    def shared_if_an_oracle(children, port, device, role):
        is_shared = role.startswith("oracle") and port._launchers[0](device).is_ours
        is_shared &= "MARK" not in os.environ  # such a test waits for all its processes to end
        found = subjects(shared_children if is_shared else children, port, device, role)
        if is_shared and found[0]._restarts_left < 0:  # a check that raised has killed it
            found[0].close()
        return found

    monkeypatch.setattr(Children, "subjects", shared_if_an_oracle)
    monkeypatch.setattr(Children, "cache", shared_children.cache)
