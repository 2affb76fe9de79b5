"""The worker's end of a forwarded port. Its source is sent, with that of what it imports.

All connections share its input and output. Each frame has a connection's number, its kind and a size.
"""

import contextlib
import os
import signal
import socket
import struct
import sys
import threading

from .job_server import JobServer

HEAD = struct.Struct("!IcI")
OPEN, DATA, END, REFUSED = b"o", b"d", b"e", b"r"


class Relay:
    """Connects the frames on its input and output to the job's server."""

    def __init__(self, server: JobServer) -> None:
        self._server = server
        self._lines: dict[int, socket.socket] = {}
        self._sending = threading.Lock()

    def _send(self, number: int, kind: bytes, data: bytes = b"") -> None:
        with self._sending:
            sys.stdout.buffer.write(HEAD.pack(number, kind, len(data)) + data)
            sys.stdout.buffer.flush()

    def _outward(self, number: int, line: socket.socket) -> None:
        with contextlib.suppress(OSError):
            for data in iter(lambda: line.recv(1 << 16), b""):
                self._send(number, DATA, data)
        self._lines.pop(number, None)
        self._send(number, END)

    def _take(self, number: int, kind: bytes, data: bytes) -> None:
        if kind == OPEN:
            try:
                line = self._lines[number] = self._server.connect()
            except OSError as error:
                return self._send(number, REFUSED, str(error).encode())
            threading.Thread(target=self._outward, args=(number, line), daemon=True).start()
        with contextlib.suppress(OSError, KeyError):
            if kind == DATA:
                self._lines[number].sendall(data)
            elif kind == END:
                self._lines[number].shutdown(socket.SHUT_WR)

    def run(self) -> None:
        signal.signal(signal.SIGTERM, lambda *_: sys.exit())
        try:
            for head in iter(lambda: sys.stdin.buffer.read(HEAD.size), b""):
                number, kind, size = HEAD.unpack(head)
                self._take(number, kind, sys.stdin.buffer.read(size))
        finally:
            self._server.end()
            os._exit(0)


if __name__ == "__main__":
    Relay(JobServer(int(sys.argv[1]), sys.argv[2:])).run()
