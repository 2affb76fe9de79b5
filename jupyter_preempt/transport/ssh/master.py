"""One `ssh -M` process, which holds a connection that other `ssh` processes open sessions in."""

from __future__ import annotations

import contextlib
import json
import os
import select
import signal
import socket
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from ..base import NoAnswerError
from .failures import failure
from .questions import Questions
from .sessions import in_master
from .settings import Host

_LOGIN = 120.0  # For each step. Long enough to confirm a login on a phone.
_STALLED = 3.0  # Then the user is shown what `ssh` has printed, such as a link to open.
# Ends `ssh` and its proxies when the daemon's end of the pipe closes, however the daemon has gone.
_LIFELINE = 'exec 3<&0 </dev/null; (read -r _ <&3; kill 0) >/dev/null 2>&1 & exec "$@" 3<&-'


def _asking_us(host: Host, address: Path) -> dict[str, str]:
    variables = {
        "SSH_ASKPASS": str(Path(__file__).with_name("askpass.sh")),
        "SSH_ASKPASS_REQUIRE": "force",
        "JUPYTER_PREEMPT_ASKPASS_PYTHON": sys.executable,
        "JUPYTER_PREEMPT_ASKPASS_SOCKET": str(address),
    }
    if host.version < (8, 4):  # It uses SSH_ASKPASS only with a display, and with no terminal.
        variables["DISPLAY"] = os.environ.get("DISPLAY") or "none"
    return variables


class Master:
    """A connection that is logged in once this is made. `path` is its control socket."""

    def __init__(
        self, host: Host, path: Path, environment: dict[str, str], questions: Questions
    ) -> None:
        self.path = path
        self.moved = time.monotonic()  # When bytes of any session last went either way.
        self._environment = environment
        self._address = Path(f"{path}q")
        self._shown = 0
        with tempfile.TemporaryFile() as self._log, socket.socket(socket.AF_UNIX) as listener:
            listener.bind(str(self._address))
            listener.listen()
            self._process = subprocess.Popen(
                ["/bin/sh", "-c", _LIFELINE, "sh", "ssh", "-MNS", str(path), *host.words],
                env=environment | _asking_us(host, self._address),
                stdin=subprocess.PIPE,
                stdout=subprocess.DEVNULL,
                stderr=self._log,
                start_new_session=True,
            )
            try:
                self._log_in(host, listener, questions)
            except BaseException:
                self.close()
                raise
            finally:
                self._address.unlink(missing_ok=True)

    def _printed(self, start: int = 0) -> bytes:
        return os.pread(self._log.fileno(), 1 << 20, start)

    def _news(self) -> str:
        data = self._printed(self._shown)
        self._shown += len(data)
        return data.decode(errors="replace")

    def _log_in(self, host: Host, listener: socket.socket, questions: Questions) -> None:
        since = time.monotonic()
        while not self.path.exists():
            if not self.is_open:
                raise failure(host, self._printed().decode(errors="replace"), questions)
            if select.select([listener], [], [], 0.02)[0]:
                self._answer(listener.accept()[0], questions)
                since = time.monotonic()
            elif time.monotonic() - since > _LOGIN:
                raise NoAnswerError(f"The login to {host.alias} did not end in {_LOGIN:g} s.")
            elif time.monotonic() - since > _STALLED:
                questions.tell(self._news())
        questions.keep()

    def _answer(self, askpass: socket.socket, questions: Questions) -> None:
        with askpass, askpass.makefile("rb") as lines:
            if not (line := lines.readline()):  # `ssh` ends a notice that is no longer needed.
                return
            asked = json.loads(line)
            try:
                answer = questions.answer(asked["text"], asked["hint"], self._news())
            except BaseException:
                self.close()  # Or it would try an empty password, which counts as a failed login.
                raise
            with contextlib.suppress(OSError):
                askpass.sendall(os.fsencode(answer) + b"\n")

    @property
    def is_open(self) -> bool:
        return self._process.poll() is None

    def answers(self, patience: float) -> bool:
        """Whether the server replies. It is asked for a subsystem that it lacks, so nothing runs."""
        words = ["ssh", *in_master(str(self.path)), "-s", "--", "host", "jupyter-preempt-probe"]
        quiet = subprocess.DEVNULL
        try:
            subprocess.run(
                words,
                env=self._environment,
                stdin=quiet,
                stdout=quiet,
                stderr=quiet,
                timeout=patience,
            )
        except subprocess.TimeoutExpired:
            return False
        return True

    def close(self) -> None:
        assert self._process.stdin
        self._process.stdin.close()
        try:
            self._process.wait(5)
        except subprocess.TimeoutExpired:
            os.killpg(self._process.pid, signal.SIGKILL)
            self._process.wait()
        self.path.unlink(missing_ok=True)
