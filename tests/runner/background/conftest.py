import contextlib

import psutil
import pytest


@pytest.fixture(autouse=True)
def no_workers_left(tmp_path):
    """A bundle that is run by hand has no backend to end the pool workers of an evicted attempt."""
    yield
    for process in psutil.process_iter():
        with contextlib.suppress(psutil.Error):
            if process.cwd().startswith(f"{tmp_path}/bundle-"):
                process.kill()
