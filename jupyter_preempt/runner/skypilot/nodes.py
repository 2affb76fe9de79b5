"""Ties the machines of a job of several nodes together, since SkyPilot replaces them all at once.

They share the job's folder, where the first leaves its port. Each of the others holds a connection
to that. It reports a notice or a failure there, and leaves when the first machine has.
"""

from __future__ import annotations

import contextlib
import os
import secrets
import signal
import sys
import threading
import time
from collections.abc import Callable
from multiprocessing import AuthenticationError, connection
from pathlib import Path
from typing import Any

from ...formats.bucket_mail import Terms
from ...formats.errors import PreemptError
from ...formats.exits import LEFT_ON_NOTICE
from ...formats.json_files import read_json, write_json
from ..pod import notices
from ..unattended import other_nodes
from ..unattended.pod_config import PodConfig

_PORT_FILE = "first-node.json"
_PATIENCE = 300.0  # SkyPilot starts all nodes at once, but their `setup` takes its time.
_NOTICE, _FAILED = b"notice", b"failed"


def first_address() -> str:
    """Where the other machines reach the first."""
    return os.environ["SKYPILOT_NODE_IPS"].split()[0]


def _not_shared(config: PodConfig) -> str:
    return (
        f"The job's machines have not found each other in {Path(config.root).parent}. The profile's "
        "`workdir` has to be a disk that all of them share. Mount it in the profile's `setup`."
    )


class OtherNodes:
    """The first machine's connections to the others."""

    def __init__(self, config: PodConfig) -> None:
        self._config = config
        self._key = secrets.token_hex()
        self._file = Path(config.root, _PORT_FILE)
        self._lines: list[Any] = []

    def gather(self) -> None:
        """Wait until all have connected. Raises if they do not."""
        count = self._config.settings["nodes"] - 1
        listener = connection.Listener(
            (first_address(), 0), backlog=128, authkey=self._key.encode()
        )
        write_json(self._file, {"port": listener.address[1], "key": self._key}, mode=0o600)

        def accept() -> None:
            with listener:
                while len(self._lines) < count:
                    with contextlib.suppress(AuthenticationError, EOFError, OSError):
                        self._lines.append(listener.accept())

        accepting = threading.Thread(target=accept, daemon=True)
        accepting.start()
        accepting.join(_PATIENCE)
        if accepting.is_alive():
            raise PreemptError(_not_shared(self._config))

    def follow(self, on_loss: Callable[[], object], on_failure: Callable[[], object]) -> None:
        """In a thread: wait until one has had a notice, has gone, or cannot run its ranks."""
        ready: list[Any] = connection.wait(self._lines)
        try:
            word = ready[0].recv_bytes()
        except (EOFError, OSError):
            word = _NOTICE
        if word == _FAILED:
            on_failure()
        else:
            on_loss()

    def has_the_folder(self) -> bool:
        """False once the machines that replace these have taken the shared folder over."""
        with contextlib.suppress(OSError, PreemptError):
            return bool(read_json(self._file)["key"] == self._key)
        return False


def _connect(config: PodConfig) -> Any:
    """The file may be missing yet, or be that of the machines before these."""
    deadline = time.monotonic() + _PATIENCE
    while time.monotonic() < deadline:
        with contextlib.suppress(OSError, EOFError, AuthenticationError, ValueError):
            # On NFS, listing the folder shows a new file sooner than asking for it does.
            os.listdir(config.root)
            told = read_json(Path(config.root, _PORT_FILE))
            return connection.Client((first_address(), told["port"]), authkey=told["key"].encode())
        time.sleep(0.2)
    raise PreemptError(_not_shared(config))


def serve_other_node(config: PodConfig, node: int, terms: Terms, cloud: str) -> None:
    """Run this machine's ranks. It returns once the first has left, whose status is the job's."""
    line, doomed, is_alone = _connect(config), threading.Event(), threading.Event()

    def tell(word: bytes) -> None:
        with contextlib.suppress(OSError):
            line.send_bytes(word)

    def listen_for_a_notice() -> None:
        notices.wait_for(cloud, terms.notice_url)
        tell(_NOTICE)

    def wait_for_the_first() -> None:
        with contextlib.suppress(EOFError, OSError):
            line.recv_bytes()
        doomed.set()
        is_alone.set()

    signal.signal(signal.SIGTERM, lambda *_: tell(_NOTICE))
    threading.Thread(target=wait_for_the_first, daemon=True).start()
    if cloud in terms.notices:
        threading.Thread(target=listen_for_a_notice, daemon=True).start()
    try:
        if other_nodes.serve(config, node, doomed) not in (0, LEFT_ON_NOTICE):
            tell(_FAILED)
    except OSError as error:
        if not is_alone.wait(1):  # The first machine deletes the folder as it leaves.
            print(f"Node {node} cannot go on: {error}.", file=sys.stderr)
            tell(_FAILED)
    is_alone.wait()
