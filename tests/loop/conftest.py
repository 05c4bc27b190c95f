import pickle

import pytest

from parity_tests.loop.sandbox import Sandbox


@pytest.fixture(scope="module")
def sandbox():
    with Sandbox() as sandbox:
        yield sandbox


@pytest.fixture
def confined(sandbox, tmp_path_factory):
    """It calls a function in a run, and returns its result. `refusals` are the last run's."""

    def confined(function, *arguments):
        mailbox = tmp_path_factory.mktemp("mailbox")

        def work():
            (mailbox / "result").write_bytes(pickle.dumps(function(*arguments)))
            return 0

        with sandbox.start(work, mailbox) as run:
            assert run.wait(120) == 0, (mailbox / "output").read_text()
        confined.refusals = run.refusals()
        return pickle.loads((mailbox / "result").read_bytes())

    return confined
