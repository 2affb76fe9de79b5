"""The interface of a transport: run a bash script, with bytes going in and coming out."""

from __future__ import annotations

import abc
import base64
import contextlib
import io
import shlex
import uuid
from collections.abc import Generator, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from ..formats.errors import PreemptError

OUT, ERR, EXIT = b"o", b"e", b"x"
Frames = Generator[tuple[bytes, bytes], None, None]  # The last is EXIT, with the status as text.
SILENCE = 60.0


class RefusedError(PreemptError):
    """The answer was no. Asking again will not help."""


class NoAnswerError(PreemptError):
    """There was no answer. What was asked may or may not have happened."""


class NotNowError(NoAnswerError):
    """The answer was no, for a reason that passes. Nothing has happened."""


class LoginNeededError(NoAnswerError):
    """The host asks for a code or a password, and this process cannot ask the user."""


@dataclass(frozen=True)
class Done:
    """The exit status and the output of a script that has ended."""

    status: int
    out: str
    err: str


class Reply(io.RawIOBase):
    """A script's output, as it comes. `status` is set once that has been read to its end."""

    def __init__(self, frames: Iterator[tuple[bytes, bytes]]) -> None:
        self._frames = frames
        self._left = memoryview(b"")
        self._err = b""
        self.status = -1

    @property
    def err(self) -> str:
        return self._err.decode(errors="replace").strip()

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        while not self._left and (frame := next(self._frames, None)):
            kind, data = frame
            if kind == OUT:
                self._left = memoryview(data)
            elif kind == ERR:
                self._err = (self._err + data)[-20_000:]
            else:
                self.status = int(data)
        size = min(len(buffer), len(self._left))
        buffer[:size], self._left = self._left[:size], self._left[size:]
        return size


class Transport(abc.ABC):
    """Runs bash scripts on one machine."""

    name = "this machine"
    is_login_shell = False

    @property
    def is_crowded(self) -> bool:
        """Whether scripts are waiting for their turn, so that one which has no end should give way."""
        return False

    @abc.abstractmethod
    def _frames(self, script: str, send: Iterable[bytes], silence: float | None) -> Frames:
        """Raises NoAnswerError when nothing has moved either way for `silence` seconds."""

    def _program(
        self, words: Sequence[str], send: Iterable[bytes], silence: float | None
    ) -> Frames:
        return self._frames(f"exec {shlex.join(words)}", send, silence)

    @contextlib.contextmanager
    def stream(
        self, script: str | list[str], send: Iterable[bytes] = (), silence: float | None = SILENCE
    ) -> Iterator[Reply]:
        """Start a script, or a program given as a list of words, and read its output as it comes."""
        frames = (
            self._frames(script, send, silence)
            if isinstance(script, str)
            else self._program(script, send, silence)
        )
        with contextlib.closing(frames):
            yield Reply(frames)

    def converse(self, script: str, send: Iterable[bytes]) -> Frames:
        """Run a script whose output comes while `send` is still waiting for more input."""
        return self._frames(script, send, None)

    def run(self, script: str, send: Iterable[bytes] = (), silence: float | None = SILENCE) -> Done:
        """Run a script to its end."""
        with self.stream(script, send, silence) as reply:
            out = reply.readall().decode(errors="replace")
        return Done(reply.status, out, reply.err)


class OverSsh(Transport):
    """A transport whose scripts run in a login shell, which is where sites put Slurm and `module`."""

    is_login_shell = True

    @abc.abstractmethod
    def _execute(self, command: str, send: Iterable[bytes], silence: float | None) -> Frames:
        """`command` goes to the account's own shell."""

    def _frames(self, script: str, send: Iterable[bytes], silence: float | None) -> Frames:
        mark = uuid.uuid4().hex
        # Start-up files may print or read. `exec` keeps ~/.bash_logout from printing too.
        # `ssh` exits with 255 when it is cut off. A script that does so prints the mark again.
        inner = (
            f"printf {mark}; printf {mark} >&2; exec <&3 3<&-; ({script}\n); status=$?; "
            f'[ $status != 255 ] || printf {mark} >&2; exec sh -c "exit $status"'
        )
        outer = f"exec bash -lc {shlex.quote(inner)} 3<&0 </dev/null"
        # The account's shell may be tcsh or fish, which quote differently.
        encoded = base64.b64encode(outer.encode(errors="surrogateescape")).decode()
        command = f"""bash -c 'eval "$(echo {encoded} | base64 -d)"'"""
        chatter = {OUT: b"", ERR: b""}
        chose_255 = False
        with contextlib.closing(self._execute(command, send, silence)) as frames:
            for kind, data in frames:
                if kind in chatter:
                    chatter[kind], found, data = (chatter[kind] + data).partition(mark.encode())
                    if not found:
                        continue
                    del chatter[kind]
                elif kind == EXIT and (int(data) < 0 or (data == b"255" and not chose_255)):
                    raise NoAnswerError(f"The connection to {self.name} was lost.")
                elif kind == EXIT and OUT in chatter:
                    said = b"".join(chatter.values()).decode(errors="replace").strip()[-500:]
                    raise NoAnswerError(
                        f"The login shell on {self.name} ended before it ran our command. Check that "
                        f"`ssh {self.name} bash -lc true` works. It said: {said or 'nothing'}"
                    )
                if kind == ERR and mark.encode() in data:
                    chose_255, data = True, data.replace(mark.encode(), b"")
                yield kind, data


def after_setup(setup: Sequence[str]) -> str:
    """The start of a script that needs a profile's lines. Some of them may work only on a node."""
    return "{ :\n" + "\n".join(setup) + "\n} </dev/null >/dev/null 2>&1; set +e\n" if setup else ""


def source_from_input(source: bytes) -> str:
    """What `python -c` takes to run this source, which is then sent ahead of its input."""
    return f"import sys; exec(sys.stdin.buffer.read({len(source)}))"
