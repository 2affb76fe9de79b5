import time


def until(condition, timeout=60, what=None):
    """What `condition` returns, as soon as that is true."""
    deadline, pause = time.monotonic() + timeout, 0.01
    while not (found := condition()):
        assert time.monotonic() < deadline, f"timed out: {what() if what else condition}"
        time.sleep(pause := min(0.1, pause * 1.1))
    return found
