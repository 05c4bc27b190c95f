import pytest

from tests.export import beside_java
from tests.python_ref.conftest import one_thread  # noqa: F401


@pytest.fixture(scope="package")
def java(tmp_path_factory):
    with beside_java.started(tmp_path_factory.mktemp("java")) as java:
        yield java
