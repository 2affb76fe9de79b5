"""The system calls at which a job stops for its tracer, and the seccomp filter that selects them."""

from __future__ import annotations

import ctypes
import errno
import os
import struct
from typing import NamedTuple


class Architecture(NamedTuple):
    """Where a processor's calls have their values, as indexes into its general registers."""

    column: int  # In `_NUMBERS`.
    audit_id: int
    registers: int
    number: int
    arguments: tuple[int, ...]
    result: int
    stack: int


ARCHITECTURE = {
    "x86_64": Architecture(0, 0xC000003E, 27, 15, (14, 13, 12, 7, 9, 8), 10, 19),
    "aarch64": Architecture(1, 0xC00000B7, 34, 8, (0, 1, 2, 3, 4, 5), 0, 31),
}.get(os.uname().machine)

AT_FDCWD = -100
# A `stat` from this descriptor is not stopped. With an absolute path the kernel ignores it.
PASSES_AS_A_FOLDER = 0x7FFFFFF0
AT_SYMLINK_NOFOLLOW = 0x100
AT_SYMLINK_FOLLOW = 0x400
AT_EMPTY_PATH = 0x1000

# On x86-64, and on ARM64, which lacks the older calls.
_NUMBERS: dict[str, tuple[int, int | None]] = {
    "write": (1, 64), "writev": (20, 66), "pwrite64": (18, 68), "pwritev": (296, 70),
    "pwritev2": (328, 287), "sendfile": (40, 71), "splice": (275, 76),
    "copy_file_range": (326, 285), "ftruncate": (77, 46), "fallocate": (285, 47),
    "mmap": (9, 222), "ioctl": (16, 29),
    "open": (2, None), "creat": (85, None), "openat": (257, 56), "truncate": (76, 45),
    "stat": (4, None), "lstat": (6, None), "newfstatat": (262, 79), "statx": (332, 291),
    "readlink": (89, None), "readlinkat": (267, 78), "getdents64": (217, 61),
    "access": (21, None), "faccessat": (269, 48), "faccessat2": (439, 439),
    "chdir": (80, 49), "fchdir": (81, 50), "getpid": (39, 172),
    "unlink": (87, None), "rmdir": (84, None), "unlinkat": (263, 35),
    "mkdir": (83, None), "mkdirat": (258, 34), "mknod": (133, None), "mknodat": (259, 33),
    "symlink": (88, None), "symlinkat": (266, 36), "link": (86, None), "linkat": (265, 37),
    "rename": (82, None), "renameat": (264, 38), "renameat2": (316, 276), "bind": (49, 200),
    "chmod": (90, None), "fchmod": (91, 52), "fchmodat": (268, 53), "fchmodat2": (452, 452),
    "chown": (92, None), "lchown": (94, None), "fchown": (93, 55), "fchownat": (260, 54),
    "utime": (132, None), "utimes": (235, None), "futimesat": (261, None), "utimensat": (280, 88),
    "setxattr": (188, 5), "lsetxattr": (189, 6), "fsetxattr": (190, 7),
    "removexattr": (197, 14), "lremovexattr": (198, 15), "fremovexattr": (199, 16),
    "execve": (59, 221), "ptrace": (101, 117), "mount": (165, 40), "move_mount": (429, 429),
    "chroot": (161, 51), "setns": (308, 268),
    "io_uring_setup": (425, 425), "openat2": (437, 437),
    "setxattrat": (463, 463), "removexattrat": (466, 466),
}  # fmt: skip
NUMBERS = {
    name: number
    for name, numbers in _NUMBERS.items()
    if ARCHITECTURE and (number := numbers[ARCHITECTURE.column]) is not None
}
NAMES = {number: name for name, number in NUMBERS.items()}
# These would reach files unseen. Their users fall back on older calls, as on an older kernel.
_ABSENT = ("io_uring_setup", "openat2", "setxattrat", "removexattrat")
_NEVER_STOPPED = ("getpid",)  # The tracer turns a call that it refuses into this.
_LOOK_UPS = ("stat", "access", "faccessat", "faccessat2")
_HARMLESS = (
    *(*_LOOK_UPS, "lstat", "newfstatat", "statx", "readlink", "readlinkat", "getdents64"),
    *("write", "writev", "mmap", "ioctl", "chdir", "fchdir", "getpid"),
)
_REACHING = {"socket": (41, 198), "kill": (62, 129)}

_LOAD, _IF_EQUAL, _IF_ANY_BIT, _RETURN = 0x20, 0x15, 0x45, 0x06
_ALLOW = (_RETURN, 0, 0, 0x7FFF0000)
_STOP = (_RETURN, 0, 0, 0x7FF00000)
_NO_SUCH_CALL = (_RETURN, 0, 0, 0x00050000 | errno.ENOSYS)
_SIGNAL = (_RETURN, 0, 0, 0x00030000)
_PROT_WRITE, _MAP_SHARED, _MAP_ANONYMOUS = 2, 1, 0x20
_FICLONE, _FICLONERANGE = 0x40049409, 0x4020940D
_PR_SET_NO_NEW_PRIVS = 38
_SET_MODE_FILTER = 1
_FLAG_SPEC_ALLOW = 4  # Without it, kernels before 5.16 slow the whole job with a mitigation.
_SECCOMP = (317, 277)

Instruction = tuple[int, int, int, int]  # The operation, its jumps if true and if false, a value.


def _argument(index: int) -> Instruction:
    return _LOAD, 0, 0, 16 + 8 * index


def _stat_rule(flags: int) -> list[Instruction]:
    """Stop unless it is an ordinary `stat` or `fstat`, of which every import makes many."""
    return [
        _argument(flags),
        (_IF_ANY_BIT, 3, 0, AT_EMPTY_PATH),
        (_IF_ANY_BIT, 3, 0, AT_SYMLINK_NOFOLLOW),
        _argument(0),
        (_IF_EQUAL, 0, 1, AT_FDCWD & 0xFFFFFFFF),
        _ALLOW,
        _STOP,
    ]


def _unless_fstat(flags: int) -> list[Instruction]:
    return [_argument(flags), (_IF_ANY_BIT, 0, 1, AT_EMPTY_PATH), _ALLOW, _STOP]


_RULES: dict[str, list[Instruction]] = {
    "newfstatat": _stat_rule(3),
    "statx": _stat_rule(2),
    "mmap": [
        _argument(2),
        (_IF_ANY_BIT, 0, 3, _PROT_WRITE),
        _argument(3),
        (_IF_ANY_BIT, 1, 0, _MAP_ANONYMOUS),
        (_IF_ANY_BIT, 1, 0, _MAP_SHARED),
        _ALLOW,
        _STOP,
    ],
    "ioctl": [
        _argument(1),
        (_IF_EQUAL, 2, 0, _FICLONE),
        (_IF_EQUAL, 1, 0, _FICLONERANGE),
        _ALLOW,
        _STOP,
    ],
    **{name: [_NO_SUCH_CALL] for name in _ABSENT},
}


def _program(architecture: Architecture, every_look_up: bool) -> list[Instruction]:
    rules = dict(_RULES)
    if every_look_up:
        rules.update(newfstatat=_unless_fstat(3), statx=_unless_fstat(2))
    else:
        rules.update({name: [_ALLOW] for name in _LOOK_UPS})
    # A 32-bit program has other numbers, so none of its calls can be let through.
    program = [(_LOAD, 0, 0, 4), (_IF_EQUAL, 1, 0, architecture.audit_id), _NO_SUCH_CALL]
    program.append((_LOAD, 0, 0, 0))
    for name, number in NUMBERS.items():
        if name not in _NEVER_STOPPED:
            rule = rules.get(name, [_STOP])
            if name in ("newfstatat", "statx"):
                rule = [_argument(0), (_IF_EQUAL, 0, 1, PASSES_AS_A_FOLDER), _ALLOW, *rule]
            program += [(_IF_EQUAL, 0, len(rule), number), *rule]
    return program


def install_filter(every_look_up: bool) -> None:
    """Make this process, and all that it starts, stop for their tracer. This cannot be undone.

    With `every_look_up` they also stop to ask whether a file is there, which imports do very often.
    """
    assert ARCHITECTURE
    _install(ARCHITECTURE, _program(ARCHITECTURE, every_look_up))


def forbid_changes() -> None:
    """Give this process SIGSYS at any call that would change a file or reach another process.

    It can still write to what it has open. This cannot be undone.
    """
    assert ARCHITECTURE
    writing = os.O_WRONLY | os.O_RDWR | os.O_CREAT | os.O_TRUNC
    rules = {number: [_SIGNAL] for name, number in NUMBERS.items() if name not in _HARMLESS}
    rules.update({numbers[ARCHITECTURE.column]: [_SIGNAL] for numbers in _REACHING.values()})
    for name, flags in (("open", 1), ("openat", 2)):
        if name in NUMBERS:
            rules[NUMBERS[name]] = [_argument(flags), (_IF_ANY_BIT, 0, 1, writing), _SIGNAL, _ALLOW]
    program = [(_LOAD, 0, 0, 0)]
    for number, rule in rules.items():
        program += [(_IF_EQUAL, 0, len(rule), number), *rule]
    _install(ARCHITECTURE, program)


def _install(architecture: Architecture, steps: list[Instruction]) -> None:
    libc = ctypes.CDLL(None, use_errno=True)
    program = b"".join(struct.pack("HBBI", *instruction) for instruction in [*steps, _ALLOW])
    instructions = ctypes.create_string_buffer(program)
    header = struct.pack("HP", len(program) // 8, ctypes.addressof(instructions))
    libc.prctl(*map(ctypes.c_long, (_PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0)))
    for flags in (_FLAG_SPEC_ALLOW, 0):  # The flag came with Linux 4.17.
        numbers = _SECCOMP[architecture.column], _SET_MODE_FILTER, flags
        if libc.syscall(*map(ctypes.c_long, numbers), header) == 0:
            return
    raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
