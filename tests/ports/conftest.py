from contextlib import closing

import pytest

from parity_tests.ports.subjects.port import Children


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
        found = subjects(shared_children if is_shared else children, port, device, role)
        if is_shared and found[0]._restarts_left < 0:  # a check that raised has killed it
            found[0].close()
        return found

    monkeypatch.setattr(Children, "subjects", shared_if_an_oracle)
    monkeypatch.setattr(Children, "cache", shared_children.cache)
