"""Checks a server's key against the known hosts."""

from __future__ import annotations

import contextlib
import fnmatch
import shlex
from collections.abc import Iterator

import paramiko

from ..base import RefusedError
from .config import Host
from .signin import Ask, CannotAskError


def _entries(host: Host) -> Iterator[tuple[str, str, str]]:
    """Marker, type and key. paramiko's own reader knows neither markers nor patterns."""
    for path in host.known_hosts:
        with contextlib.suppress(OSError):
            for words in map(str.split, path.read_text(errors="replace").splitlines()):
                marker = words.pop(0) if words and words[0].startswith("@") else ""
                if len(words) >= 3 and _matches(host.known_as, words[0]):
                    yield marker, words[1], words[2]


def _matches(name: str, patterns: str) -> bool:
    if patterns.startswith("|1|"):
        with contextlib.suppress(ValueError, AssertionError):
            return paramiko.HostKeys.hash_host(name, patterns) == patterns
        return False
    hits = [
        pattern
        for pattern in patterns.lower().split(",")
        if fnmatch.fnmatchcase(name.lower(), pattern.removeprefix("!").replace("[", "[[]"))
    ]
    return bool(hits) and not any(pattern.startswith("!") for pattern in hits)


def _file_with(host: Host, key: str) -> str:
    holders = (p for p in host.known_hosts if p.is_file() and key in p.read_text(errors="replace"))
    return shlex.quote(str(next(holders, host.known_hosts[0])))


def prefer_known_types(transport: paramiko.Transport, host: Host) -> None:
    known = {kind for marker, kind, _ in _entries(host) if not marker}
    known |= {"rsa-sha2-256", "rsa-sha2-512"} if "ssh-rsa" in known else set()
    options = transport.get_security_options()
    options.key_types = sorted(options.key_types, key=lambda kind: kind not in known)


def check(host: Host, key: paramiko.PKey, ask: Ask | None) -> None:
    entries = [(marker, text) for marker, _, text in _entries(host) if marker != "@cert-authority"]
    if ("@revoked", key.get_base64()) in entries:
        raise RefusedError(f"The host key of {host.alias} is revoked. Ask the site about it.")
    known = [text for marker, text in entries if not marker]
    if key.get_base64() in known:
        return
    if known:
        raise RefusedError(
            f"The host key of {host.alias} has changed, to {key.fingerprint}. Someone may be "
            "listening in, so nothing was sent. If the site has announced the new key, forget the "
            f"old one with `ssh-keygen -R '{host.known_as}' -f {_file_with(host, known[0])}`."
        )
    unknown = f"{host.alias} is not a known host. Its {key.get_name()} key is {key.fingerprint}."
    if host.strictness not in ("accept-new", "no", "off"):
        if ask is None and host.strictness == "ask":
            raise CannotAskError(host.alias, "its host key to be confirmed")
        if not (ask and host.strictness == "ask"):
            raise RefusedError(f"{unknown} Add it to {host.known_hosts[0]}.")
        if ask(f"{unknown}\nTrust it (yes/no)? ", True).strip().lower() not in ("y", "yes"):
            raise RefusedError(f"{unknown} You did not accept it.")
    host.known_hosts[0].parent.mkdir(mode=0o700, exist_ok=True)
    with open(host.known_hosts[0], "a") as file:
        file.write(f"\n{host.known_as} {key.get_name()} {key.get_base64()}\n")
