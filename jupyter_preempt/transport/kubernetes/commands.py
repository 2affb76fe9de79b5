"""Runs a command in a pod, as `kubectl exec` does."""

from __future__ import annotations

import contextlib
import itertools
import json
import threading
import time
from collections.abc import Iterable, Sequence
from typing import Any

import websocket

from ..base import ERR, EXIT, OUT, Frames, NoAnswerError, Transport, source_from_input
from .api import Api, ApiError

CONTAINER = "job"
# The first that can end a command's input. It came with Kubernetes 1.30.
_PROTOCOL = "v5.channel.k8s.io"
_IN, _OUT, _ERR, _STATUS, _SIZE, _CLOSE = (bytes([n]) for n in (0, 1, 2, 3, 4, 255))
_PING = 20.0  # Load balancers drop a connection that is quiet for a minute.


class Command:
    """A command that is running in a pod."""

    def __init__(self, api: Api, pod: str, words: Sequence[str], terminal: bool = False) -> None:
        streams = {"stdin": 1, "stdout": 1, "tty" if terminal else "stderr": 1}
        self._pod = pod
        self._moved = time.monotonic()
        self._failure: BaseException | None = None
        try:
            self._socket = api.socket(
                api.path("pods", f"{pod}/exec"),
                _PROTOCOL,
                container=CONTAINER,
                command=list(words),
                **streams,
            )
        except ApiError as error:
            if error.status == 403:
                raise
            raise NoAnswerError(f"Cannot reach the pod {pod}. {error}") from None
        self._socket.settimeout(None)

    def _send(self, data: bytes) -> bool:
        try:
            self._socket.send_binary(data)
        except (websocket.WebSocketException, OSError):
            return False  # The reader hears why.
        self._moved = time.monotonic()
        return True

    def resize(self, columns: int, lines: int) -> None:
        self._send(_SIZE + json.dumps({"Width": columns, "Height": lines}).encode())

    def _feed(self, chunks: Iterable[bytes]) -> None:
        try:
            if all(self._send(_IN + chunk) for chunk in chunks if chunk):
                self._send(_CLOSE + _IN)
        except BaseException as error:  # Such as a file that cannot be read.
            self._failure = error
            self._abort()

    def _abort(self) -> None:
        with contextlib.suppress(OSError, AttributeError):
            self._socket.sock.shutdown(2)

    def _watch(self, silence: float | None, over: threading.Event) -> None:
        pinged = time.monotonic()
        while not over.wait(1):
            now = time.monotonic()
            if silence and now - self._moved > silence:
                self._failure = NoAnswerError(f"The pod {self._pod} was silent for {silence:g} s.")
                return self._abort()
            if now - max(pinged, self._moved) > _PING and not self._socket.lock.locked():
                pinged = now
                with contextlib.suppress(websocket.WebSocketException, OSError):
                    self._socket.ping()

    def frames(self, send: Iterable[bytes], silence: float | None) -> Frames:
        over, status = threading.Event(), b""
        threading.Thread(target=self._feed, args=(send,), daemon=True).start()
        threading.Thread(target=self._watch, args=(silence, over), daemon=True).start()
        try:
            with contextlib.suppress(websocket.WebSocketException, OSError):
                while not status and (message := self._socket.recv()):
                    channel, data = message[:1], message[1:]
                    if channel == _STATUS:
                        status = data
                    elif data:
                        yield OUT if channel == _OUT else ERR, data
                    self._moved = time.monotonic()
            if self._failure:
                raise self._failure
            yield EXIT, b"%d" % self._exit_status(status)
        finally:
            over.set()
            self._abort()
            self._socket.shutdown()

    def _exit_status(self, text: bytes) -> int:
        status: Any = {}
        with contextlib.suppress(ValueError, KeyError, TypeError):
            status = json.loads(text)
            if status["status"] == "Success":
                return 0
            for cause in status["details"]["causes"]:
                if cause.get("reason") == "ExitCode":
                    return int(cause["message"])
        said = status.get("message", "") if isinstance(status, dict) else ""
        raise NoAnswerError(f"The connection to the pod {self._pod} has ended. {said}".strip())


class InPod(Transport):
    """A transport into one pod. An image may have no shell, so a program is started without one."""

    def __init__(self, api: Api, pod: str) -> None:
        self.name = f"the pod {pod}"
        self._api = api
        self._pod = pod

    def pod(self) -> str:
        return self._pod

    def _frames(self, script: str, send: Iterable[bytes], silence: float | None) -> Frames:
        return self._program(["bash", "-c", script], send, silence)

    def _program(
        self, words: Sequence[str], send: Iterable[bytes], silence: float | None
    ) -> Frames:
        # A command goes in the address, which proxies limit to a few thousand characters.
        if list(words[-2:-1]) == ["-c"] and words[1] == "-I":
            source = words[-1].encode()
            words = [*words[:-1], source_from_input(source)]
            send = itertools.chain([source], send)
        yield from Command(self._api, self.pod(), words).frames(send, silence)
