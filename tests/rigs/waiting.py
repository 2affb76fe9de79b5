import time


def until(condition, timeout=60, what=None):
    """What `condition` returns, as soon as that is true."""
    deadline = time.monotonic() + timeout
    while not (found := condition()):
        assert time.monotonic() < deadline, f"timed out: {what() if what else condition}"
        time.sleep(0.02)
    return found
