"""Runs a command where nothing that it starts can reach the rest of the machine.

    sudo python tests/rigs/confine.py python -m pytest -m confined

Slurm signals processes when it cleans up after a job. So it gets PID, mount, host-name and network
namespaces of its own, and runs as a user who exists only in them. Root is needed to make those.
With --as-root first, the command stays root in them, as a hub must to start its users' servers.
"""

import os
import shutil
import socket
import subprocess
import sys
import tempfile
from pathlib import Path

UID = 61_234
USER = "researcher"
USERS = {USER: UID, "colleague": UID + 1}
_AS_ROOT = "--as-root"
_NAMESPACES = ["--pid", "--fork", "--mount-proc", "--kill-child", "--net", "--uts", "--ipc"]
_INSIDE = "--inside"


def is_in_the_guest():
    """Whether this is the QEMU guest of `scripts/test-slurm`, which has no network."""
    return Path("/proc/1/cmdline").read_text() == "bash\0/given/init\0"


def why_not_confined(uid=UID):
    if os.getuid() != uid:
        return f"this is not user {uid}"
    if is_in_the_guest():
        return None
    first = Path("/proc/1/cmdline").read_text().split("\0")
    if _INSIDE not in first or not first[1].endswith(Path(__file__).name):
        return "this is not a PID namespace of the tests' own"
    if {name for _, name in socket.if_nameindex()} & {"inner", "outer"} != {"inner", "outer"}:
        return "this is not a network namespace of the tests' own"
    return None


def _run(*words):
    subprocess.run(list(map(str, words)), check=True, close_fds=False)


def _make_readable(paths):
    """An interpreter may be under /root. Cover what is private, and put back only what is needed."""
    opened = {path: os.open(path, os.O_PATH) for path in paths}
    for path in sorted(paths):
        for parent in reversed(path.parents):
            if parent.exists() and not parent.stat().st_mode & 0o001:
                _run("mount", "-t", "tmpfs", "-o", "mode=755", "cover", parent)
        if not path.exists():
            path.mkdir(parents=True)
            os.set_inheritable(opened[path], True)
            _run("mount", "--no-canonicalize", "--bind", f"/proc/self/fd/{opened[path]}", path)


def _first_process(home, command):
    assert os.getpid() == 1
    socket.sethostname("login")
    # Slurm resolves names with AI_ADDRCONFIG, which wants an address besides loopback.
    _run("ip", "link", "add", "inner", "type", "veth", "peer", "name", "outer")
    _run("ip", "address", "add", "192.0.2.1/24", "dev", "inner")
    for link in ("lo", "inner", "outer"):
        _run("ip", "link", "set", link, "up")
    as_root = command[0] == _AS_ROOT
    homes = {name: f"{home}/{name}" if as_root else home for name in USERS}
    for name, line in {
        "passwd": "\n".join(f"{n}:x:{uid}:{uid}::{homes[n]}:/bin/bash" for n, uid in USERS.items()),
        "group": "\n".join(f"{name}:x:{uid}:" for name, uid in USERS.items()),
        "hosts": "127.0.0.1 login other node1 node2",
    }.items():
        copy = Path(home, f".{name}")
        copy.write_text(f"{Path('/etc', name).read_text()}\n{line}\n")
        _run("mount", "--bind", copy, f"/etc/{name}")
    # So that a test's sshd can have one-time codes.
    Path(home, "pam.d").mkdir()
    os.chown(Path(home, "pam.d"), UID, UID)
    _run("mount", "--bind", Path(home, "pam.d"), "/etc/pam.d")
    Path(home, "small").mkdir()
    limits = f"size=48m,nr_inodes=10000,uid={UID}"
    _run("mount", "-t", "tmpfs", "-o", limits, "small", Path(home, "small"))
    # A job that SkyPilot starts on Slurm has its folder there.
    _run("mount", "-t", "tmpfs", "-o", "mode=1777", "own", "/var/tmp")
    _make_readable({Path(path).resolve() for path in (sys.prefix, sys.base_prefix, ".")})
    uid = 0 if as_root else UID
    os.chown(home, uid, uid)
    os.chmod(home, 0o711 if as_root else 0o700)
    path = [os.path.dirname(sys.executable), "/usr/local/bin", "/usr/bin", "/bin", "/usr/sbin"]
    kept = {
        name: os.environ[name]
        for name in os.environ
        if name.startswith(("CI", "OPENBLAS", "QEMU_ACCEL", "SCREENSHOTS"))
    }
    own = {"HOME": home, "TMPDIR": home, "USER": USER, "LOGNAME": USER, "LANG": "C.UTF-8"}
    options = f"-p no:cacheprovider {os.environ.get('PYTEST_ADDOPTS', '')}"
    child = subprocess.Popen(
        command[as_root:],
        env={**kept, **own, "PATH": ":".join(path), "PYTEST_ADDOPTS": options},
        cwd=os.getcwd(),
        user=uid,
        group=uid,
        extra_groups=[],
    )
    while (ended := os.wait())[0] != child.pid:  # Orphans come to the first process.
        pass
    return os.waitstatus_to_exitcode(ended[1])


def main(words):
    if words[0] == _INSIDE:
        os.umask(0o022)
        return _first_process(words[1], words[2:])
    home = tempfile.mkdtemp(prefix="confined-", dir="/tmp")
    try:
        return subprocess.call(
            ["unshare", *_NAMESPACES, sys.executable, __file__, _INSIDE, home, *words]
        )
    finally:
        shutil.rmtree(home)


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
