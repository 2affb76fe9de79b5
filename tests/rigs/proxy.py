"""A TCP proxy on loopback that can delay, slow down or swallow what passes."""

import contextlib
import queue
import socket
import threading
import time

from rigs.ports import free_port


class Proxy:
    def __init__(self, target, delay=0.0, port=None):
        self.port = port or free_port()
        self.delay = delay  # Each way.
        self.rate = None  # Bytes a second.
        self.passing = threading.Event()
        self.passing.set()
        self.bytes = {"up": 0, "down": 0}
        self._target = target
        self._sockets = [socket.create_server(("127.0.0.1", self.port))]
        _in_background(self._accept, self._sockets[0])

    def _accept(self, listener):
        while True:
            near = listener.accept()[0]
            try:
                far = socket.create_connection(("127.0.0.1", self._target))
            except OSError:
                near.close()
                continue
            self._sockets += [near, far]
            for source, sink, way in ((near, far, "up"), (far, near, "down")):
                source.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
                held = queue.Queue(256 if self.delay else 1)
                _in_background(self._read, source, held)
                _in_background(self._write, sink, held, way)

    def _read(self, source, held):
        with contextlib.suppress(OSError):
            while data := source.recv(1 << 16 if self.rate else 1 << 20):
                held.put((time.monotonic() + self.delay, data))
        held.put((0, b""))

    def _write(self, sink, held, way):
        while True:
            due, data = held.get()
            if (wait := max(due - time.monotonic(), len(data) / self.rate if self.rate else 0)) > 0:
                time.sleep(wait)
            self.passing.wait()
            if not data:
                return sink.shutdown(socket.SHUT_RDWR)
            sink.sendall(data)
            self.bytes[way] += len(data)

    def cut(self):
        """End the connections that are open."""
        for end in self._sockets[1:]:
            _shut(end)
        del self._sockets[1:]

    def close(self):
        _shut(self._sockets[0])
        self.cut()


def _shut(end):
    with contextlib.suppress(OSError):
        end.shutdown(socket.SHUT_RDWR)


def _in_background(function, *arguments):
    def run():
        with contextlib.suppress(OSError):
            function(*arguments)

    threading.Thread(target=run, daemon=True).start()
