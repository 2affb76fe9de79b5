"""Connects to the job's own server on a port, and starts that with the user's command if needed."""

from __future__ import annotations

import os
import re
import signal
import socket
import subprocess
import sys
import time

from ...formats.run_variables import BESIDE
from .port_owners import Owner, PortOwners

_OTHERS = (Owner.ANOTHER_JOB, Owner.ANOTHER_USER)
_STARTING = 60
_FURTHER_PORTS = 100  # TensorBoard, Gradio and Streamlit count upwards from one that is taken.


def _connect(port: int) -> socket.socket:
    return socket.create_connection(("localhost", port))


def _free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return int(probe.getsockname()[1])


class JobServer:
    """What the user means by this port of this job. It has another number if that one is taken."""

    def __init__(self, port: int, command: list[str]) -> None:
        self._port = port
        self._command = command
        self._owners = PortOwners(os.path.basename(os.environ[BESIDE]))
        self._process: subprocess.Popen[bytes] | None = None
        self._given: int | None = None  # The port that the command was left to use, or was told to.

    def connect(self) -> socket.socket:
        """Raises OSError, with the cause, if the job has no server there."""
        if self._command:
            return self._connect_or_start()
        if (owner := self._owners.of(self._port)) in _OTHERS:
            raise self._taken(owner)
        return _connect(self._port)

    def end(self) -> None:
        if self._process and self._is_running:
            os.killpg(self._process.pid, signal.SIGTERM)

    @property
    def _is_running(self) -> bool:
        return self._process is not None and self._process.poll() is None

    def _taken(self, owner: Owner) -> OSError:
        return OSError(
            f"it is in use by {owner.value}. Choose another port, or give a command that names "
            "this one, which then gets a free one in its place"
        )

    def _connect_or_start(self) -> socket.socket:
        deadline, starts = time.monotonic() + _STARTING, 0
        while True:
            owner = self._owners.of(self._port)
            try:
                if port := self._own_port(owner):
                    return _connect(port)
                trouble = OSError("its command has not opened the port")
            except OSError as error:
                trouble = error
            is_taken = owner not in (Owner.NOBODY, Owner.THIS_JOB)
            # Another job's server may have got the port just before ours did.
            may_start = not starts or (is_taken and self._given == self._port)
            if time.monotonic() > deadline or not (self._is_running or may_start):
                raise self._taken(owner) if is_taken and not self._given else trouble
            if not self._is_running:
                self._start(is_taken)
                starts += 1
            time.sleep(0.2)

    def _own_port(self, owner: Owner) -> int | None:
        if self._process and self._is_running:
            # It may be a daemon's, as with `docker run -p`. With no /proc, it seems to be nobody's.
            if self._given and self._owners.of(self._given) not in _OTHERS:
                return self._given
            further = range(self._port, self._port + _FURTHER_PORTS)
            return self._owners.first_of_group(self._process.pid, further)
        # With no /proc, only a connection shows whether the port is in use.
        is_unknown = not os.path.exists("/proc/net/tcp")
        return self._port if owner is Owner.THIS_JOB or is_unknown else None

    def _start(self, is_taken: bool) -> None:
        words, self._given = self._command, self._port
        if is_taken:
            named, free = re.compile(rf"(?<![\w./-]){self._port}(?![\w./-])"), _free_port()
            words = [named.sub(str(free), word) for word in words]
            self._given = None if words == self._command else free
        self._process = subprocess.Popen(
            words, stdin=subprocess.DEVNULL, stdout=sys.stderr, start_new_session=True
        )
