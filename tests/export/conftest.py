from tests.python_ref.conftest import one_thread  # noqa: F401
