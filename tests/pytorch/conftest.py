import pytest


@pytest.fixture(autouse=True)
def _always(one_thread):
    """These models are too small for more, and workers in threads share the cores."""
