"""The first process of a job's pod."""

from __future__ import annotations

import os
import signal
import sys
import threading
from collections.abc import MutableMapping
from pathlib import Path

from ...formats.exits import LEFT_ON_NOTICE
from ...formats.json_files import read_json
from ..unattended import other_nodes
from ..unattended.leader import Leader
from ..unattended.pod_config import PodConfig
from .paths import GIVEN, POD_NAME, ROOT


def _be_init() -> None:
    """Returns in a child. Orphans come to the first process, and no signal from inside kills it."""
    signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTERM])
    if child := os.fork():
        signal.signal(signal.SIGTERM, lambda *_: os.kill(child, signal.SIGTERM))
    else:
        os.setsid()
        signal.signal(signal.SIGTERM, lambda *_: os._exit(LEFT_ON_NOTICE))
    signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGTERM])
    while child:
        pid, status = os.wait()
        if pid == child:
            code = os.waitstatus_to_exitcode(status)
            os._exit(code if code >= 0 else 128 - code)


def find_the_driver(
    variables: MutableMapping[str, str], root: Path = Path("/usr/local/nvidia")
) -> None:
    """GKE mounts NVIDIA's driver there, and only CUDA's own images have it on their paths."""
    for name, folder in (("LD_LIBRARY_PATH", root / "lib64"), ("PATH", root / "bin")):
        entries = [entry for entry in variables.get(name, "").split(":") if entry]
        if folder.is_dir() and str(folder) not in entries:
            variables[name] = ":".join([*entries, str(folder)])


def main() -> int:
    _be_init()
    find_the_driver(os.environ)
    config = PodConfig(**read_json(Path(GIVEN, "order.json")))
    try:
        if node := int(os.environ.get("JOB_COMPLETION_INDEX", 0)):
            doomed = threading.Event()
            signal.signal(signal.SIGTERM, lambda *_: doomed.set())
            return other_nodes.serve(config, node, doomed)
        return Leader(config, os.environ[POD_NAME]).serve()
    except OSError as error:
        print(
            f"The pod cannot go on: {error}. Check that user {os.getuid()} can write to {ROOT}, "
            "and that there is room.",
            file=sys.stderr,
        )
        return 1


if __name__ == "__main__":
    status = main()
    sys.stderr.flush()
    os._exit(status)  # The thread that echoes the log may hold the lock of the output.
