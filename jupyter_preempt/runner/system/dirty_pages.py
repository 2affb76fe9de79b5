"""Asks Linux whether memory has been written to, so that unchanged data need not be read.

A framework's own version counters miss writes through `.data` or `.numpy()`; page tables do not.
This uses userfaultfd's asynchronous write protection (Linux 6.7), which needs no privilege and no
handler: the first write to a page just clears a bit. Without it every page counts as written.
"""

from __future__ import annotations

import ctypes
import fcntl
import mmap
import os
import platform
import struct
import sys

PAGE = mmap.PAGESIZE

_SYSCALL = {"x86_64": 323, "aarch64": 282}
_USER_MODE_ONLY = 1
_API, _REGISTER, _WRITEPROTECT = 0xC018AA3F, 0xC020AA00, 0xC018AA06
_FEATURES = 1 << 13 | 1 << 15  # WP_UNPOPULATED, WP_ASYNC
_SCAN, _ONLY_IF_WATCHED, _WRITTEN = 0xC0606610, 2, 2  # PAGEMAP_SCAN, a flag of it, and a category.
# The top byte of a pagemap entry. Bit 1 is "write-protected". Bit 5 marks file and shared pages,
# which another process can change unseen. It shows only with bit 7, "present".
_UNTOUCHED = bytes(top for top in range(256) if top & 0xA2 == 0x82)


class PageWatch:
    """Tells whether pages of this process have been written to since they were watched."""

    def __init__(self) -> None:
        self._faults = self._pagemap = -1
        number = _SYSCALL.get(platform.machine())
        if sys.platform != "linux" or number is None:
            return
        faults = ctypes.CDLL(None).syscall(number, os.O_CLOEXEC | _USER_MODE_ONLY)
        if faults < 0:
            return
        try:
            fcntl.ioctl(faults, _API, struct.pack("QQQ", 0xAA, _FEATURES, 0))
            self._pagemap = os.open("/proc/self/pagemap", os.O_RDONLY)
            self._faults = faults
        except OSError:
            os.close(faults)

    @property
    def available(self) -> bool:
        """Whether this system can watch pages."""
        return self._faults >= 0

    def watch(self, start: int, end: int) -> bool:
        """Start watching whole pages. False where that is not possible."""
        if not self.available or end <= start:
            return False
        try:
            fcntl.ioctl(self._faults, _REGISTER, struct.pack("QQQQ", start, end - start, 2, 0))
            fcntl.ioctl(self._faults, _WRITEPROTECT, struct.pack("QQQ", start, end - start, 1))
        except OSError:
            return False
        return True

    def is_blind(self) -> bool:
        """Whether a driver holds some of this process's pages, and can write to them unseen."""
        if not self.available:
            return True
        with open("/proc/self/status", "rb") as status:
            return any(line.startswith(b"VmPin:") and int(line.split()[1]) for line in status)

    def untouched(self, start: int, end: int) -> bool:
        """Whether none of these watched pages has been written to."""
        # Memory that `mremap` has moved here is not watched, but before Linux 6.13 it keeps its bits.
        scan = struct.pack("12Q", 96, _ONLY_IF_WATCHED, start, end, 0, 0, 0, 0, 0, _WRITTEN, 0, 0)
        try:
            fcntl.ioctl(self._pagemap, _SCAN, scan)
        except OSError:
            return False
        size = (end - start) // PAGE * 8
        entries = os.pread(self._pagemap, size, start // PAGE * 8)
        return len(entries) == size and not entries[7::8].translate(None, _UNTOUCHED)
