import pytest
import torch


@pytest.fixture(autouse=True)
def _one_thread():
    """These models are too small for more, and workers in threads share the cores."""
    before = torch.get_num_threads()
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(before)
