import pytest
import torch


@pytest.fixture(autouse=True)
def _one_thread():
    """The models are tiny, and on a busy machine a second thread only spins."""
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(threads)
