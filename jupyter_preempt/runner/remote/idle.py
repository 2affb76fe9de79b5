"""The first process of a helper pod. It ends once no command has run in the pod for a while."""

import signal
import sys
import time

from ..system import proc

_FOR_THE_FIRST, _FOR_THE_NEXT = 60.0, 15.0  # Seconds to wait for a command.


def _is_in_use() -> bool:
    """A command that `exec` has started has no parent inside the container."""
    return any(process.pid != 1 and process.parent == 0 for process in proc.all_processes())


if __name__ == "__main__":
    signal.signal(signal.SIGTERM, lambda *_: sys.exit())
    until = time.monotonic() + _FOR_THE_FIRST
    while time.monotonic() < until:
        time.sleep(0.1)
        if _is_in_use():
            until = time.monotonic() + _FOR_THE_NEXT
