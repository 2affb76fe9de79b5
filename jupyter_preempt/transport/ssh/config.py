"""What `~/.ssh/config` says about a host. paramiko reads it, but follows no `Include`."""

from __future__ import annotations

import getpass
import glob
import os
import re
import shlex
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import paramiko

from ..base import RefusedError

_DESTINATION = re.compile(r"(?:ssh://)?(?:(.+)@)?(?:\[(.+)\]|([^:]+))(?::(\d+))?")
_LINE = re.compile(r"\s*(\w+)(?:\s*=\s*|\s+)(.*?)\s*")
_DEFAULT_KEYS = ("~/.ssh/id_ed25519", "~/.ssh/id_ecdsa", "~/.ssh/id_rsa")


@dataclass(frozen=True)
class Host:
    """The settings for one SSH host."""

    alias: str
    name: str
    port: int
    user: str
    keys: list[Path]
    only_those_keys: bool
    agent: str | None
    jumps: list[str]
    proxy_command: str | None
    known_as: str
    known_hosts: list[Path]  # A new key goes into the first.
    strictness: str
    timeout: float


def _lines(path: Path, base: Path, block: str = "Host *", depth: int = 0) -> Iterator[str]:
    try:
        text = path.read_text(encoding="utf-8-sig", errors="replace")
    except OSError:
        return
    for line in text.splitlines():
        found = _LINE.fullmatch(line)
        if not found:
            continue
        key, value = found[1].lower(), found[2]
        if key == "include" and depth < 16:
            for pattern in shlex.split(value, comments=True):
                for name in sorted(glob.glob(str(base / os.path.expanduser(pattern)))):
                    yield from _lines(Path(name), base, block, depth + 1)
                    yield block  # What follows an Include is in the block that it was in.
            continue
        if not key.endswith("command"):
            value = re.sub(r"\s+#.*", "", value)
        block = f"{key} {value}" if key in ("host", "match") else block
        yield f"{key} {value}"


def look_up(destination: str) -> Host:
    """The settings for a destination, which is an alias or `[USER@]HOST[:PORT]`."""
    found = _DESTINATION.fullmatch(destination)
    user, alias, port = (
        (found[1], found[2] or found[3], found[4]) if found else (None, destination, None)
    )
    folders = Path("~/.ssh").expanduser(), Path("/etc/ssh")
    files = [folder / name for folder, name in zip(folders, ("config", "ssh_config"), strict=True)]
    try:
        lines = [line for file in files for line in ("Host *", *_lines(file, file.parent))]
        config = paramiko.SSHConfig.from_text("\n".join(lines)).lookup(alias)
        number = int(port or config.get("port", 22))
        timeout = float(config.get("connecttimeout", 30))
    except (paramiko.SSHException, ValueError) as error:
        raise RefusedError(f"Cannot read {files[0]}: {error}. Mend that line.") from None

    def setting(name: str) -> str | None:
        value = config.get(name)
        return None if value in (None, "none") else value

    def paths(name: str, default: str) -> list[Path]:
        return [Path(word).expanduser() for word in shlex.split(config.get(name, default))]

    name = config["hostname"]
    return Host(
        alias=alias,
        name=name,
        port=number,
        user=user or config.get("user") or getpass.getuser(),
        keys=[Path(key).expanduser() for key in config.get("identityfile", _DEFAULT_KEYS)],
        only_those_keys=config.get("identitiesonly", "no").lower() == "yes",
        agent=config.get("identityagent"),
        jumps=(setting("proxyjump") or "").replace(",", " ").split(),
        proxy_command=setting("proxycommand"),
        known_as=setting("hostkeyalias") or (name if number == 22 else f"[{name}]:{number}"),
        known_hosts=paths("userknownhostsfile", "~/.ssh/known_hosts ~/.ssh/known_hosts2")
        + paths("globalknownhostsfile", "/etc/ssh/ssh_known_hosts"),
        strictness=config.get("stricthostkeychecking", "ask").lower(),
        timeout=timeout,
    )
