import pytest
from rigs import gpus


@pytest.fixture
def gpu(monkeypatch):
    """Each process that the test starts has a GPU."""
    for name, value in {**gpus.environment(), "JUPYTER_PREEMPT_CHECK_GPU": "0"}.items():
        monkeypatch.setenv(name, value)
