"""What Linux's `/proc` says about processes and the machine.

A process that has gone, and a system that has no `/proc`, give empty answers.
"""

from __future__ import annotations

import contextlib
import fcntl
import os
import re
import stat as modes
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

_NETWORKED = re.compile(r"nfs4?|lustre|gpfs|beegfs|ceph|cifs|smb3|panfs|wekafs|virtiofs|9p|fuse.*")


class ProcessStat(NamedTuple):
    """The fields of `/proc/PID/stat` that the runner uses."""

    pid: int
    is_zombie: bool
    parent: int
    group: int
    cpu_seconds: float  # With that of its children that have ended.
    started: int  # In clock ticks since the boot.


def _read(path: str) -> str:
    with contextlib.suppress(OSError):
        return os.fsdecode(Path("/proc", path).read_bytes())
    return ""


def _numbered(folder: str) -> list[int]:
    with contextlib.suppress(OSError):
        return [int(name) for name in os.listdir(f"/proc/{folder}") if name.isdecimal()]
    return []


def _kilobytes(path: str, key: str) -> int | None:
    """A line such as `VmRSS: 12 kB`, in bytes."""
    found = re.search(rf"^{key}:\s+(\d+)", _read(path), re.MULTILINE)
    return int(found[1]) << 10 if found else None


def stat(pid: int) -> ProcessStat | None:
    """The state of a process, or None if there is no such process."""
    # The command's name comes before these, in brackets, and may hold any character.
    fields = _read(f"{pid}/stat").rpartition(")")[2].split()
    if not fields:
        return None
    cpu_seconds = sum(map(int, fields[11:15])) / os.sysconf("SC_CLK_TCK")
    parent, group, started = int(fields[1]), int(fields[2]), int(fields[19])
    return ProcessStat(pid, fields[0] == "Z", parent, group, cpu_seconds, started)


def all_processes() -> Iterator[ProcessStat]:
    """Every process that this one can see."""
    return filter(None, map(stat, _numbered("")))


def children(pid: int) -> list[int]:
    """The processes that any thread of this one has started."""
    if sys.platform == "linux" and pid == os.getpid():
        try:  # Each checkpoint asks, and this is far quicker than to read a file for each thread.
            os.waitid(os.P_ALL, 0, os.WEXITED | os.WNOHANG | os.WNOWAIT)
        except ChildProcessError:
            return []
    lists = (_read(f"{pid}/task/{thread}/children") for thread in _numbered(f"{pid}/task"))
    return [int(child) for text in lists for child in text.split()]


def family(pid: int) -> Iterator[int]:
    """A process and all its descendants."""
    yield pid
    for child in children(pid):
        yield from family(child)


def name(pid: int) -> str:
    """The name of the program that a process runs, as `ps` shows it."""
    return _read(f"{pid}/comm").strip()


def executable(pid: int) -> str:
    """The path of the program that a process runs."""
    with contextlib.suppress(OSError):
        return os.readlink(f"/proc/{pid}/exe")
    return ""


def environment(pid: int) -> dict[str, str]:
    """The variables that a process was started with."""
    return parse_environment(_read(f"{pid}/environ"))


def parse_environment(text: str) -> dict[str, str]:
    """The variables in the format of `/proc/PID/environ` and of `env -0`."""
    return dict(entry.split("=", 1) for entry in text.split("\0") if "=" in entry)


def resident_memory(pid: int) -> int:
    """The bytes of memory that a process holds, shared pages included."""
    return _kilobytes(f"{pid}/status", "VmRSS") or 0


def proportional_memory(pid: int) -> int | None:
    """The same, with each shared page divided among those who share it. It is slower to read."""
    return _kilobytes(f"{pid}/smaps_rollup", "Pss")


def bytes_transferred(pid: int) -> int:
    """How many bytes a process has read and written, with those of files that it has mapped."""
    counts = re.findall(r"^(?:rchar|wchar|read_bytes): (\d+)", _read(f"{pid}/io"), re.MULTILINE)
    return sum(map(int, counts))


def process_of(thread: int) -> int:
    """The process that a thread belongs to."""
    found = re.search(r"^Tgid:\s+(\d+)", _read(f"{thread}/status"), re.MULTILINE)
    return int(found[1]) if found else thread


def open_for_writing() -> set[int]:
    """The inodes that this user's processes have open for writing."""
    found = set()
    for pid in _numbered(""):
        for descriptor in _numbered(f"{pid}/fd"):
            link = f"/proc/{pid}/fd/{descriptor}"
            with contextlib.suppress(OSError):
                if os.lstat(link).st_mode & modes.S_IWUSR:
                    found.add(os.stat(link).st_ino)
    return found


def overwritten_by(pid: int) -> dict[str, int]:
    """The paths that a process has open to write, but not only to append, each with its flags."""
    found = {}
    for descriptor in _numbered(f"{pid}/fd"):
        link = f"/proc/{pid}/fd/{descriptor}"
        with contextlib.suppress(OSError):
            if os.lstat(link).st_mode & modes.S_IWUSR:
                found[os.readlink(link)] = position_and_flags(pid, descriptor)[1]
    return {path: flags for path, flags in found.items() if not flags & os.O_APPEND}


def locked_inodes() -> set[int]:
    """The inodes on which this process holds a POSIX lock."""
    return set(map(int, re.findall(rf" {os.getpid()} \w+:\w+:(\d+) ", _read("locks"))))


def position_and_flags(thread: int, descriptor: int) -> tuple[int, int]:
    """The offset of an open file, and the flags that it was opened with."""
    words = _read(f"{thread}/fdinfo/{descriptor}").split()
    return (int(words[1]), int(words[3], 8)) if words else (0, 0)


def mapped_inodes(pid: int) -> set[int]:
    """The inodes of the files that a process has mapped to write into them."""
    return set(map(int, re.findall(r"^\S+ .w.s \S+ \S+ (\d+)", _read(f"{pid}/maps"), re.M)))


def _mount_of(path: str) -> tuple[str, str]:
    mounts = [line.split()[1:4] for line in _read("self/mounts").splitlines()]
    above = [mount for mount in mounts if Path(path).is_relative_to(mount[0])]
    _, kind, options = max(reversed(above), key=lambda mount: len(mount[0]), default=["", "", ""])
    return kind, options


def file_system_of(path: str) -> str:
    """The type of the file system that holds a path, such as `ext4` or `nfs`."""
    return _mount_of(path)[0]


class WrittenFile(NamedTuple):
    """A regular file that a process has open for writing."""

    descriptor: int
    path: str
    inode: int


def written_files(pid: int) -> list[WrittenFile]:
    """The regular files that a process has open for writing, without those that are deleted."""
    found = []
    for descriptor in _numbered(f"{pid}/fd"):
        link = f"/proc/{pid}/fd/{descriptor}"
        with contextlib.suppress(OSError):
            if os.lstat(link).st_mode & modes.S_IWUSR and (path := os.readlink(link))[:1] == "/":
                status = os.stat(path)
                if modes.S_ISREG(status.st_mode):
                    found.append(WrittenFile(descriptor, path, status.st_ino))
    return found


def target_of(pid: int, descriptor: int) -> str:
    """What a process's descriptor refers to: a path, or a text such as `pipe:[7]`."""
    with contextlib.suppress(OSError):
        return os.readlink(f"/proc/{pid}/fd/{descriptor}")
    return ""


def has_a_write_lock(descriptor: int) -> bool:
    """Whether this process has locked a part of a file for writing, through this descriptor."""
    return bool(re.search(r"^lock:.* WRITE ", _read(f"self/fdinfo/{descriptor}"), re.MULTILINE))


def appends(descriptor: int) -> bool:
    """Whether each write to a descriptor of this process goes to the end of its file."""
    return bool(fcntl.fcntl(descriptor, fcntl.F_GETFL) & os.O_APPEND)


def shared_mappings() -> set[str]:
    """The files that this process has mapped so that its writes to memory reach them."""
    return set(re.findall(r"^\S+ rw.s \S+ \S+ \S+ +(/.*)", _read("self/maps"), re.MULTILINE))


def path_of(descriptor: int) -> str:
    """The absolute path of a file that this process has open."""
    with contextlib.suppress(OSError):
        return os.readlink(f"/proc/self/fd/{descriptor}")
    return ""


def available_memory() -> int | None:
    """The bytes that the machine can still give without swapping."""
    return _kilobytes("meminfo", "MemAvailable")


def memory_control_groups(root: Path = Path("/")) -> list[Path]:
    """The folders of the control groups, of version 1 or 2, that account for this process's memory."""
    folders = []
    for line in _read(str(root / "proc/self/cgroup")).splitlines():
        _, controllers, name = line.split(":", 2)
        if controllers in ("", "memory"):
            folders.append(root / "sys/fs/cgroup" / controllers / name.lstrip("/"))
    return folders


def processor() -> str:
    """The model name of the machine's processor."""
    found = re.search(r"^model name\s*:(.*)", _read("cpuinfo"), re.MULTILINE)
    return found[1].strip() if found else ""


def boot_id() -> str:
    """A value that differs between machines, and after each boot."""
    return _read("sys/kernel/random/boot_id").strip()


def nvidia_driver() -> str:
    """The version line of NVIDIA's kernel module."""
    return _read("driver/nvidia/version")


class TcpSocket(NamedTuple):
    """One end of a TCP connection, or a listener."""

    port: int
    peer_port: int  # 0 for a listener.
    address: str  # As the kernel prints it, in hexadecimal.
    user: int
    inode: int  # 0 once it has been closed, and then `user` means nothing.


def tcp_sockets() -> list[TcpSocket]:
    """The TCP sockets of all users in this network namespace."""
    found = []
    for line in (*_read("net/tcp").splitlines()[1:], *_read("net/tcp6").splitlines()[1:]):
        words = line.split()
        (address, port), peer_port = words[1].split(":"), words[2].partition(":")[2]
        found.append(
            TcpSocket(int(port, 16), int(peer_port, 16), address, int(words[7]), int(words[9]))
        )
    return found


def listeners() -> list[TcpSocket]:
    """The sockets that wait for connections."""
    return [socket for socket in tcp_sockets() if not socket.peer_port]


def holders_of(socket_inode: int) -> list[int]:
    """Those of this user's processes that have a socket open."""
    link = f"socket:[{socket_inode}]"
    return [
        pid
        for pid in _numbered("")
        if any(target_of(pid, descriptor) == link for descriptor in _numbered(f"{pid}/fd"))
    ]


def shares_locks_between_hosts(path: str) -> bool:
    """False if a path's file system is known to keep a `flock` to the host that takes it."""
    kind, options = _mount_of(path)
    local = {"localflock", "nolock", "local_lock=all", "local_lock=flock", "nobrl"}
    return not (kind.startswith(("fuse", "beegfs", "9p")) or local & set(options.split(",")))


def is_on_this_machine(path: str) -> bool:
    """Whether a path is on a disk that other machines do not see."""
    return not _NETWORKED.fullmatch(file_system_of(path))
