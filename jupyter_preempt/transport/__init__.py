"""Runs a command and moves bytes, here or over SSH."""

from __future__ import annotations

from pathlib import Path

from .base import LoginNeededError, NoAnswerError, RefusedError, Transport
from .processes import LocalTransport
from .ssh import PodAccess
from .ssh.client import DaemonTransport
from .ssh.sessions import ControlSocket

__all__ = ["LoginNeededError", "NoAnswerError", "PodAccess", "RefusedError", "Transport", "connect"]


def connect(
    host: str | None,
    control_socket: str | None,
    environment: dict[str, str],
    anchor: Path,
    pod: PodAccess | None = None,
) -> Transport:
    """A transport to a host, or with None to this machine.

    Nothing happens until it is used. A kept connection ends when the folder `anchor` goes.
    """
    if host is None:
        return LocalTransport(environment)
    if control_socket:
        return ControlSocket(host, control_socket, environment)
    return DaemonTransport(host, environment, anchor, pod)
