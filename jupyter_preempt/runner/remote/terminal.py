"""python -c THIS COMMAND ...: runs a command on a terminal, for `preempt shell`.

Its input comes in frames, so that a new size of the window can come among the keys. A frame is a
kind, a length and that many bytes. The first one is the size.
"""

from __future__ import annotations

import contextlib
import fcntl
import os
import pty
import signal
import struct
import sys
import termios
import threading

KEYS, SIZE = b"k", b"s"
_HEAD = struct.Struct("!cI")


def frame(kind: bytes, data: bytes) -> bytes:
    """One frame of input, as it is sent."""
    return _HEAD.pack(kind, len(data)) + data


def _read_frame() -> tuple[bytes, bytes]:
    """The kind is empty at the end of the input."""
    head = sys.stdin.buffer.read(_HEAD.size)
    if len(head) < _HEAD.size:
        return b"", b""
    kind, length = _HEAD.unpack(head)
    return kind, sys.stdin.buffer.read(length)


def _resize(terminal: int, size: bytes) -> None:
    lines, columns = struct.unpack("!2H", size)
    fcntl.ioctl(terminal, termios.TIOCSWINSZ, struct.pack("4H", lines, columns, 0, 0))


def _pass_input_on(terminal: int, pid: int) -> None:
    while True:
        kind, data = _read_frame()
        if kind == SIZE:
            _resize(terminal, data)
        elif kind == KEYS:
            while data:
                data = data[os.write(terminal, data) :]
        else:
            os.kill(pid, signal.SIGHUP)
            return


def _run(command: list[str]) -> int:
    _, size = _read_frame()
    pid, terminal = pty.fork()
    if not pid:
        _resize(0, size)
        os.execvp(command[0], command)
    threading.Thread(target=_pass_input_on, args=(terminal, pid), daemon=True).start()
    with contextlib.suppress(OSError):  # Linux ends a terminal's output with EIO.
        while data := os.read(terminal, 1 << 16):
            sys.stdout.buffer.write(data)
            sys.stdout.buffer.flush()
    code = os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])
    return code if code >= 0 else 128 - code


if __name__ == "__main__":
    os._exit(_run(sys.argv[1:]))
