"""Opens a connection to a host, through its jump hosts."""

from __future__ import annotations

import dataclasses
import shlex
import socket
from pathlib import Path
from typing import Any

import paramiko

from ..base import RefusedError
from . import PodAccess, config, hostkeys
from .signin import Ask, Credentials

# The default window allows 40 MB/s at 50 ms. With a far larger one, sshd spends its time on its buffer.
_WINDOW = 8 << 20
_PACKET = 128 << 10


def _route(destination: str, depth: int = 0) -> list[config.Host]:
    if depth > 8:
        raise RefusedError(f"The ProxyJump of {destination} goes in a circle. Mend ~/.ssh/config.")
    host = config.look_up(destination)
    first = _route(host.jumps[0], depth + 1) if host.jumps else []
    return [*first, *map(config.look_up, host.jumps[1:]), host]


def _as_pod(host: config.Host, pod: PodAccess) -> config.Host:
    return dataclasses.replace(
        host,
        known_hosts=[Path(pod.pins), *([] if pod.rented else host.known_hosts)],
        strictness="yes" if host.strictness == "yes" and not pod.rented else "accept-new",
        keys=[Path(pod.identity)] if pod.identity else host.keys,
        agent="none" if pod.identity else host.agent,
        timeout=min(host.timeout, 10),
    )


def _wire(host: config.Host, through: paramiko.Transport | None) -> Any:
    address = host.name, host.port
    if through:
        return through.open_channel("direct-tcpip", address, ("127.0.0.1", 0), timeout=host.timeout)
    if host.proxy_command:
        return paramiko.ProxyCommand(shlex.join(["/bin/sh", "-c", host.proxy_command]))
    wire = socket.create_connection(address, host.timeout)
    wire.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return wire


def dial(
    destination: str, credentials: Credentials, ask: Ask | None, pod: PodAccess | None
) -> list[paramiko.Transport]:
    """Connect and sign in. Returns one transport for each hop, with the destination's last."""
    hops: list[paramiko.Transport] = []
    try:
        *jumps, last = _route(destination)
        for host in (*jumps, _as_pod(last, pod) if pod else last):
            wire = _wire(host, hops[-1] if hops else None)
            hops.append(
                transport := paramiko.Transport(
                    wire, default_window_size=_WINDOW, default_max_packet_size=_PACKET
                )
            )
            transport.banner_timeout, transport.auth_timeout = host.timeout, 300
            options = transport.get_security_options()
            options.ciphers = sorted(options.ciphers, key=lambda name: "gcm" not in name)
            hostkeys.prefer_known_types(transport, host)
            transport.start_client(timeout=host.timeout)
            hostkeys.check(host, transport.get_remote_server_key(), ask)
            credentials.sign_in(transport, host, ask)
            transport.set_keepalive(15)
    except BaseException:
        for hop in reversed(hops):
            hop.close()
        raise
    return hops
