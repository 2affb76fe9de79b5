"""Guards a forward that listens on this machine's loopback, which all its users and pages share."""

from __future__ import annotations

import contextlib
import os
import platform
import re
import socket
import sys

import psutil

from ...formats.errors import PreemptError
from ...runner.system import proc

_COOKIES = re.compile(rb"\r\ncookie:[^\r]*", re.IGNORECASE)
_LOGIN = re.compile(rb"(?<=[ ;:])((?:username-|jupyterhub-)[^=;]*=)([^;]*)")
_LONGEST_HEADER = 1 << 20


def listen(port: int) -> socket.socket:
    """Open a listening socket on a port of the loopback interface."""
    try:
        return socket.create_server(("127.0.0.1", port))
    except OSError as error:
        raise PreemptError(
            f"Cannot listen on port {port}: {error.strerror}. Choose another, as in 16006:6006."
        ) from None


def is_from_this_user(connection: socket.socket) -> bool:
    """Whether the other end is this user's, or root's, who could read it in any case."""
    try:
        (host, port), own_port = connection.getpeername(), connection.getsockname()[1]
    except OSError:
        return False
    if sys.platform != "linux":
        return _is_held_by_this_user((host, port), own_port)
    address = f"{int.from_bytes(socket.inet_aton(host), sys.byteorder):08X}"
    ends = [
        end
        for end in proc.tcp_sockets()
        if (end.port, end.peer_port) == (port, own_port) and end.address.endswith(address)
    ]
    if not ends:  # Under WSL it may be a program of Windows, which Linux does not list.
        return "microsoft" in platform.release().lower()
    return all(end.inode and end.user in (0, os.getuid()) for end in ends)


def _is_held_by_this_user(peer: tuple[str, int], own_port: int) -> bool:
    for process in psutil.process_iter():
        with contextlib.suppress(psutil.Error):
            if process.uids().real == os.getuid() and any(
                end.raddr and (tuple(end.laddr), end.raddr.port) == (peer, own_port)
                for end in process.net_connections("tcp4")
            ):
                return True
    return False


class LoginMask:
    """Overwrites Jupyter's login cookies in what one connection sends.

    A browser sends the cookies of 127.0.0.1 to each of its ports. Those of a Jupyter server behind
    the forward have `own_port` in their name, and pass.
    """

    def __init__(self, own_port: int) -> None:
        self._own = re.compile(rb"-%d\b" % own_port)
        self._before = b""  # The start of a header that the last block has cut off.

    def _cookie(self, found: re.Match[bytes]) -> bytes:
        return found[0] if self._own.search(found[1]) else found[1] + b"x" * len(found[2])

    def __call__(self, data: bytes) -> bytes:
        whole = self._before + data
        masked = _COOKIES.sub(lambda header: _LOGIN.sub(self._cookie, header[0]), whole)
        last = whole[max(0, whole.rfind(b"\r")) :]
        self._before = last[:_LONGEST_HEADER] if _COOKIES.match(last) else last[:16]
        return masked[len(whole) - len(data) :]
