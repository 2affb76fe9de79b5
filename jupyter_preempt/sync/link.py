"""Calls on `far`, at a site."""

from __future__ import annotations

import contextlib
import io
import itertools
import json
import os
import shlex
import stat
import sys
import time
from collections.abc import Iterable, Iterator
from importlib import resources
from pathlib import Path
from typing import IO, Any

from ..model.records import Site
from ..transport import NoAnswerError, RefusedError, Transport
from ..transport.base import SILENCE, after_setup
from .far import BLOCK

Upload = tuple[str, Path | bytes]  # A name under the site's root, and its content.
_LONGEST_LINE = 1 << 20


class Link:
    def __init__(self, transport: Transport, site: Site) -> None:
        self.transport = transport
        self.site = site

    @contextlib.contextmanager
    def call(
        self, do: str, files: Iterable[bytes] = (), silence: float | None = SILENCE, **request: Any
    ) -> Iterator[tuple[Iterator[dict[str, Any]], IO[bytes]]]:
        """The lines of the reply, and the stream in which the bytes of files follow them."""
        source = resources.files(__package__).joinpath("far.py").read_text(encoding="utf-8")
        python = "python3" if self.site.host else shlex.quote(sys.executable)
        script = f"command -v {python} >/dev/null || {{ :\n{after_setup(self.site.setup)}}}\n"
        script += f"exec {python} -I -S -c {shlex.quote(source)}"
        send = itertools.chain([json.dumps({"do": do, **request}).encode() + b"\n"], files)
        with self.transport.stream(script, send, silence) as reply:
            stream = io.BufferedReader(reply, BLOCK)
            try:
                yield map(json.loads, iter(lambda: stream.readline(_LONGEST_LINE), b"")), stream
            except (ValueError, KeyError, TypeError, EOFError) as error:
                raise NoAnswerError(
                    f"{self.transport.name} sent a garbled reply: {error}."
                ) from None
            stream.read()
            if reply.status:
                kind = RefusedError if reply.status in (1, 127) else NoAnswerError
                raise kind(f"On {self.transport.name}: {reply.err or 'a transfer was ended'}.")

    def ask(self, do: str, silence: float | None = SILENCE, **request: Any) -> list[dict[str, Any]]:
        with self.call(do, (), silence, **request) as (lines, _):
            return list(lines)

    def lacking(self, files: dict[str, Path]) -> list[Upload]:
        """Those of these files that the site does not have whole."""
        sizes = {name: path.stat().st_size for name, path in files.items()}
        names = {
            line.get("name") for line in self.ask("lacking", folder=self.site.root, sizes=sizes)
        }
        return [(name, path) for name, path in files.items() if name in names]

    def upload(self, files: Iterable[Upload]) -> None:
        """Each appears whole or not at all, in this order."""
        with self.call("receive", _framed(files), root=self.site.root):
            pass


def _framed(files: Iterable[Upload]) -> Iterator[bytes]:
    for name, content in files:
        with io.BytesIO(content) if isinstance(content, bytes) else open(content, "rb") as file:
            size, mode, modified = file.seek(0, os.SEEK_END), 0o600, time.time()
            if isinstance(content, Path):
                mode, modified = stat.S_IMODE(content.stat().st_mode), int(content.stat().st_mtime)
            file.seek(0)
            header = {"name": name, "size": size, "mode": mode | 0o600, "time": modified}
            yield json.dumps(header).encode() + b"\n"
            while size:
                if not (data := file.read(min(size, BLOCK // 4))):
                    raise OSError(0, "it shrank while it was being sent", str(content))
                size -= len(data)
                yield data


def read_exactly(stream: IO[bytes], size: int) -> Iterator[bytes]:
    while size > 0:
        if not (data := stream.read(min(size, BLOCK))):
            raise EOFError("it was cut off")
        size -= len(data)
        yield data
