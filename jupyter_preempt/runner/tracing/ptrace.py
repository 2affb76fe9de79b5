"""Follows a process and its descendants with ptrace, and hands over each call at which they stop."""

from __future__ import annotations

import contextlib
import ctypes
import errno
import os
import signal
import sys
from collections.abc import Callable
from typing import Optional

from ..outside.journal import KILLED
from .syscalls import ARCHITECTURE, NAMES, NUMBERS

_CONTINUE, _TO_THE_CALLS_END, _SEIZE, _LISTEN = 7, 24, 0x4206, 0x4208
_GET_REGISTERS, _SET_REGISTERS = 0x4204, 0x4205
_GENERAL_REGISTERS, _ARM_CALL_NUMBER = 1, 0x404
# Mark the stops at a call's end; follow fork, vfork, clone and seccomp; die with the tracer.
_OPTIONS = 0x1 | 0x2 | 0x4 | 0x8 | 0x80 | 0x100000
_STOP_AT_THE_EXIT, _GET_EVENT_MESSAGE = 0x40, 0x4201
_EXIT_EVENT, _SECCOMP_EVENT, _STOP_EVENT = 6, 7, 128
_ASK_TO_END = signal.SIGTERM, signal.SIGINT, signal.SIGHUP, signal.SIGQUIT
_AT_THE_CALLS_END = signal.SIGTRAP | 0x80
_ALL_THREADS = 0x40000000
_PAGE = 4096
_RED_ZONE = 128  # Bytes below the stack pointer that the running function may be using.

_Span = ctypes.c_size_t * 2  # A `struct iovec`.
_SPANS = ctypes.c_void_p, ctypes.c_ulong  # An array of them, and its length.
if sys.platform == "linux":
    _libc = ctypes.CDLL(None, use_errno=True)
    _ptrace = _libc.ptrace
    _ptrace.argtypes = [ctypes.c_long, ctypes.c_long, ctypes.c_void_p, ctypes.c_void_p]
    _read_memory = _libc.process_vm_readv
    _read_memory.argtypes = [ctypes.c_int, *_SPANS, *_SPANS, ctypes.c_ulong]


class UnseenError(Exception):
    """The thread has died, or it gave a bad address."""


class ClosedError(UnseenError):
    """The process has closed its memory to tracers, as `gpg` does."""


def _request(request: int, thread: int, address: int, data: object) -> None:
    if _ptrace(request, thread, address, data) < 0:
        raise UnseenError(os.strerror(ctypes.get_errno()))


class Call:
    """A system call at which a thread has stopped. Changed arguments are put back at its end."""

    def __init__(self, thread: int) -> None:
        assert ARCHITECTURE
        self.thread = thread
        self._architecture = ARCHITECTURE
        self._registers = (ctypes.c_int64 * ARCHITECTURE.registers)()
        self._span = _Span(ctypes.addressof(self._registers), 8 * ARCHITECTURE.registers)
        _request(_GET_REGISTERS, thread, _GENERAL_REGISTERS, self._span)
        values = self._registers[:]
        self.name = NAMES.get(values[ARCHITECTURE.number], "")
        self.arguments: list[int] = [values[index] for index in ARCHITECTURE.arguments]
        self.changed: dict[int, int] = {}  # What each changed register held.
        self.at_its_end: list[Callable[[], object]] = []  # Only run if an argument is changed.
        self._free = values[ARCHITECTURE.stack] - _RED_ZONE

    def integer(self, index: int) -> int:
        """An argument of C's type `int`. The register's upper half may hold anything."""
        return ((self.arguments[index] + (1 << 31)) & 0xFFFFFFFF) - (1 << 31)

    def read(self, address: int, size: int) -> bytes:
        """Bytes of the thread's memory."""
        buffer = ctypes.create_string_buffer(size)
        here = _Span(ctypes.addressof(buffer), size)
        if _read_memory(self.thread, here, 1, _Span(address, size), 1, 0) != size:
            kind = ClosedError if ctypes.get_errno() == errno.EPERM else UnseenError
            raise kind(os.strerror(ctypes.get_errno()))
        return buffer.raw

    def write(self, address: int, data: bytes) -> None:
        """Change the thread's memory."""
        try:
            with open(f"/proc/{self.thread}/mem", "r+b", buffering=0) as memory:
                os.pwrite(memory.fileno(), data, address)
        except OSError as error:
            raise UnseenError(error.strerror) from None

    def text(self, index: int) -> str:
        """An argument that is a C string. A null pointer gives the empty string."""
        address = self.arguments[index]
        if not address:
            return ""
        data = self.read(address, _PAGE - address % _PAGE)  # The next page may not be there.
        if b"\0" not in data:
            data += self.read(address + len(data), _PAGE)
        return os.fsdecode(data.partition(b"\0")[0])

    def set_argument(self, index: int, value: int) -> None:
        """Have the kernel carry out the call with another argument."""
        register = self._architecture.arguments[index]
        self.changed.setdefault(register, self._registers[register])
        self._set(register, value)

    def set_text(self, index: int, text: str) -> None:
        """The same for a string, which is put on the unused part of the thread's stack."""
        data = os.fsencode(text) + b"\0"
        self._free -= len(data)
        try:
            self.write(self._free, data)
        except UnseenError:  # The stack ends here. The call must not go ahead as it is.
            raise PermissionError(errno.EFAULT, os.strerror(errno.EFAULT)) from None
        self.set_argument(index, self._free)

    def become(self, name: str) -> None:
        """Have the kernel carry out another call with these arguments."""
        if os.uname().machine == "aarch64":
            number = ctypes.c_int(NUMBERS[name])
            span = _Span(ctypes.addressof(number), ctypes.sizeof(number))
            _request(_SET_REGISTERS, self.thread, _ARM_CALL_NUMBER, span)
        else:
            self._set(self._architecture.number, NUMBERS[name])

    def refuse(self, error_number: int) -> Afterwards:
        """Have the call do nothing. Returned by a handler, this makes it fail, or with 0 succeed."""
        self.become("getpid")
        return lambda result: -error_number

    def _set(self, register: int, value: int) -> None:
        self._registers[register] = value
        _request(_SET_REGISTERS, self.thread, _GENERAL_REGISTERS, self._span)

    def end(self, afterwards: Afterwards | None) -> None:
        """At the call's end: put the arguments back, and let `afterwards` see the result."""
        _request(_GET_REGISTERS, self.thread, _GENERAL_REGISTERS, self._span)
        for register, value in self.changed.items():
            if register != self._architecture.result:
                self._set(register, value)
        for action in self.at_its_end:
            action()
        instead = afterwards(self._registers[self._architecture.result]) if afterwards else None
        if instead is not None:
            self._set(self._architecture.result, instead)


# Gets a call's result, which is minus an errno if it failed. It may return another in its place.
Afterwards = Callable[[int], Optional[int]]
Handler = Callable[[Call], Optional[Afterwards]]


def seize(pid: int, with_exits: bool = False) -> None:
    """Become the tracer of a process that has one thread. Raises `UnseenError` if that is refused."""
    _request(_SEIZE, pid, 0, _OPTIONS | (_STOP_AT_THE_EXIT if with_exits else 0))


def _dies_of_a_signal(thread: int) -> bool:
    status = ctypes.c_ulong()
    _request(_GET_EVENT_MESSAGE, thread, 0, ctypes.byref(status))
    return os.WIFSIGNALED(status.value)


def follow(
    handle: Handler,
    ended: Callable[[int], object],
    interrupted: Callable[[int, bool], object] = lambda thread, dies: None,
) -> None:
    """Serve the traced threads until all have gone. `ended` gets the id of each that goes.

    `interrupted` gets that of one that a signal asks to end, and if it was seized `with_exits`, of one
    that dies of a signal. Its files are still open then.
    """
    under_way: dict[int, tuple[Call, Afterwards | None]] = {}
    while True:
        try:
            thread, status = os.waitpid(-1, _ALL_THREADS)
        except ChildProcessError:
            return
        if not os.WIFSTOPPED(status):
            if cut_off := under_way.pop(thread, (None, None))[1]:
                with contextlib.suppress(UnseenError):
                    cut_off(KILLED)
            ended(thread)
            continue
        event, number = status >> 16, os.WSTOPSIG(status)
        how, passed_on = _CONTINUE, 0
        with contextlib.suppress(UnseenError):
            if event == _SECCOMP_EVENT:
                call = Call(thread)
                afterwards = handle(call)
                if afterwards or call.changed:
                    under_way[thread] = call, afterwards
                    how = _TO_THE_CALLS_END
            elif number == _AT_THE_CALLS_END:
                call, afterwards = under_way.pop(thread)
                call.end(afterwards)
            elif event == _STOP_EVENT and number != signal.SIGTRAP:
                how = _LISTEN  # Stopped, as by Slurm's suspend. It stays so until SIGCONT.
            elif event == _EXIT_EVENT and _dies_of_a_signal(thread):
                interrupted(thread, True)
            elif not event:
                passed_on = number
                if number in _ASK_TO_END:
                    interrupted(thread, False)
        _ptrace(how, thread, None, passed_on)
