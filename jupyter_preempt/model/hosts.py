"""The name under which a store knows this machine.

A laptop's host name changes with its network, while the supervisor and the local jobs run on. So the
name that a machine has when it first uses a store is kept until it restarts, which ends those too.
`/etc/machine-id` would not do: login nodes and containers that come from one image may share it.
"""

from __future__ import annotations

import contextlib
import functools
import hashlib
import os
import socket
import subprocess
import sys
import tempfile
from pathlib import Path

_names: dict[Path, str] = {}


def _boot_marks() -> list[object]:
    if sys.platform == "darwin":
        return [subprocess.check_output(["/usr/sbin/sysctl", "-n", "kern.bootsessionuuid"])]
    # Containers share a boot, and a new one may get the namespace's number of an old one.
    started = None
    with contextlib.suppress(OSError):  # `hidepid` may hide the first process.
        started = Path("/proc/1/stat").read_bytes().rpartition(b")")[2].split()[19]
    boot = Path("/proc/sys/kernel/random/boot_id").read_bytes()
    return [boot, os.readlink("/proc/self/ns/uts"), started]


@functools.cache
def _boot() -> str | None:
    """What is the same for all processes of this machine until it restarts, and for no others."""
    with contextlib.suppress(OSError, subprocess.CalledProcessError):
        if (marks := _boot_marks())[0]:
            return hashlib.sha256(repr(marks).encode()).hexdigest()[:32]
    return None


def _write_unless_it_exists(path: Path, text: str) -> None:
    """A hard link is made whole in one step, also on NFS, and the first to make it wins."""
    with tempfile.NamedTemporaryFile("w", encoding="utf-8", dir=path.parent, prefix=".") as file:
        file.write(text)
        file.flush()
        os.link(file.name, path)


def this_host(store: Path) -> str:
    """This machine's name in the records and leases of the store at this path."""
    if store not in _names and (boot := _boot()):
        path = store / "supervisors" / f"{boot}.host"
        with contextlib.suppress(OSError):
            if not path.exists():
                _write_unless_it_exists(path, socket.gethostname())
        with contextlib.suppress(OSError):
            _names[store] = path.read_text(encoding="utf-8")
    return _names.get(store) or socket.gethostname()
