"""The first process of a job's pod."""

from __future__ import annotations

import contextlib
import os
import signal
import subprocess
import sys
import time
from collections.abc import MutableMapping
from pathlib import Path

from ...formats.bundle import checkpoints_in
from ...formats.checkpoints import FINAL
from ...formats.exits import LEFT_ON_NOTICE
from ...formats.json_files import read_json
from ..unattended.leader import Leader
from ..unattended.pod_config import PodConfig
from ..unattended.rendezvous import Rendezvous
from .paths import GIVEN, POD_NAME, ROOT, SECRETS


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


def _serve_other_node(config: PodConfig, node: int) -> int:
    rendezvous, final, doomed = Rendezvous(config), checkpoints_in(config.folder).path(FINAL), []
    signal.signal(signal.SIGTERM, lambda *_: doomed.append(True))
    status = 0
    while not (final.exists() or doomed or status > 0):
        rendezvous.call(node, afresh=status < 0)
        python, status = None, 0
        while not (final.exists() or doomed or (python := rendezvous.answer())):
            if rendezvous.was_passed_over():
                break
            time.sleep(0.1)
        if python:
            status = _take_part(config, rendezvous, node, python, doomed)
    return 0 if final.exists() else LEFT_ON_NOTICE if doomed else status


def _take_part(
    config: PodConfig, rendezvous: Rendezvous, node: int, python: str, doomed: list[bool]
) -> int:
    command = [python, str(config.folder / "bundle/job.py"), "--run", str(config.folder)]
    child = subprocess.Popen(
        [*command, "--secrets", SECRETS],
        env={**os.environ, **rendezvous.variables(node)},
        start_new_session=True,
    )
    told, began = False, time.monotonic()
    while child.poll() is None and not rendezvous.is_over():
        if doomed and not told:
            told = True
            child.terminate()
        time.sleep(0.1)
    with contextlib.suppress(ProcessLookupError):
        os.killpg(child.pid, signal.SIGKILL)
    # One that fails this late has waited in vain for a first pod that was taken away.
    return -signal.SIGKILL if child.wait() and time.monotonic() - began > 300 else child.wait()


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
            return _serve_other_node(config, node)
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
