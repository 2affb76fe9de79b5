import time


def until(condition, timeout=60, what=None):
    """What `condition` returns, as soon as that is true."""
    deadline, pause = time.monotonic() + timeout, 0.01
    while True:
        began = time.monotonic()
        if found := condition():
            return found
        assert time.monotonic() < deadline, f"timed out: {what() if what else condition}"
        pause = min(0.1, pause * 1.1)
        # A condition that starts a program would take a core from what it is waiting for.
        time.sleep(max(pause, min(0.5, 3 * (time.monotonic() - began))))
