import itertools
import os
import socket

# Below the range that the kernel hands out, and apart for each pytest worker.
_PORTS = itertools.count(10_000 + 1000 * int(os.environ.get("PYTEST_XDIST_WORKER", "gw0")[2:]))


def free_port():
    while True:
        with socket.socket() as probe:
            if probe.connect_ex(("127.0.0.1", port := next(_PORTS))):
                return port
