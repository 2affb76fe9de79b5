"""The client of `runner.remote.transfer_server`."""

from __future__ import annotations

import contextlib
import io
import itertools
import json
import shlex
import stat
import sys
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import IO, Any, NamedTuple

from ..model.records import Site
from ..runner.remote.programs import program_source
from ..runner.remote.transfer_server import BLOCK
from ..transport import NoAnswerError, RefusedError, Transport
from ..transport.base import SILENCE, after_setup
from ..transport.logout import outliving_the_login

_SERVER = ("formats.atomic_files", "formats.disk_usage", "runner.remote.transfer_server")
_LONGEST_LINE = 64 << 20
_CHANNELS = 5  # OpenSSH's window lets each carry 2 MB in a round trip.

# The lines of a reply, and the stream in which the bytes of files follow them.
Replies = tuple[Iterator[dict[str, Any]], IO[bytes]]


class Upload(NamedTuple):
    """A file to be uploaded."""

    name: str  # Under the site's root.
    content: Path | bytes
    offset: int = 0  # How much of it an earlier transfer left there.

    @property
    def size(self) -> int:
        whole = (
            len(self.content) if isinstance(self.content, bytes) else self.content.stat().st_size
        )
        return whole - self.offset


class Meter:
    """Is told how a transfer goes. This base class ignores it."""

    def begin(self, size: int) -> None:
        pass

    def add(self, size: int) -> None:
        pass


class TransferClient:
    """Transfers files to and from one site. Each call starts the server there anew."""

    def __init__(self, transport: Transport, site: Site, meter: Meter | None = None) -> None:
        self.transport = transport
        self.site = site
        self.meter = meter or Meter()

    @property
    def lanes(self) -> int:
        """How many calls a large transfer may be spread over."""
        return 1 if self.transport.is_crowded else _CHANNELS

    @contextlib.contextmanager
    def call(
        self,
        do: str,
        files: Iterable[bytes] = (),
        silence: float | None = SILENCE,
        program: Sequence[str] = (),
        detaches: bool = False,
        **request: Any,
    ) -> Iterator[Replies]:
        """Send a request, with the bytes of `files` after it, and give the reply as it comes.

        `program` is what follows `python3`, if that is not the transfer server. With `detaches`,
        it may leave processes running.
        """
        python = self.site.python or ("python3" if self.site.host else sys.executable)
        program = program or ["-c", program_source(*_SERVER)]
        words = [python, "-I", "-S", *program]
        if detaches and self.transport.is_login_shell:
            words = outliving_the_login(words)
        script = f"command -v {shlex.quote(python)} >/dev/null ||"
        script += f" {{ :\n{after_setup(self.site.setup)}}}\nexec {shlex.join(words)}"
        send = itertools.chain([json.dumps({"do": do, **request}).encode() + b"\n"], files)
        with self.transport.stream(script if self.site.setup else words, send, silence) as reply:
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
                raise kind(f"On {self.transport.name}: {reply.err or 'a transfer was cut off'}.")

    def ask(self, do: str, silence: float | None = SILENCE, **request: Any) -> list[dict[str, Any]]:
        """Send a request, and return the lines of its reply."""
        with self.call(do, (), silence, **request) as (lines, _):
            return list(lines)

    def lacking(self, files: dict[str, Path]) -> list[Upload]:
        """Those of these files that the site does not have whole."""
        sizes = {name: path.stat().st_size for name, path in files.items()}
        lines = self.ask("lacking", silence=600, folder=self.site.root, sizes=sizes)
        have = {line.get("name"): int(line.get("have", 0)) for line in lines}
        return [Upload(name, path, have[name]) for name, path in files.items() if name in have]

    def upload(self, files: Iterable[Upload], then: Iterable[Upload] = ()) -> None:
        """Upload files. Each appears whole or not at all, and those of `then` after all others."""
        sizes = {file: file.size for file in files}
        self.meter.begin(sum(sizes.values()))
        lanes: list[list[Upload]] = [[] for _ in range(min(self.lanes, sum(sizes.values()) >> 22))]
        if len(lanes) > 1:
            for number, file in enumerate(sorted(sizes, key=sizes.__getitem__, reverse=True)):
                lanes[number % len(lanes)].append(file)
            with ThreadPoolExecutor(len(lanes)) as pool:
                list(pool.map(self._upload, lanes))
        self._upload([*(sizes if len(lanes) <= 1 else ()), *then])
        self.meter.begin(0)

    def _upload(self, files: list[Upload]) -> None:
        if files:
            with self.call(
                "receive", _batched(_framed(files), self.meter.add), root=self.site.root
            ):
                pass


def _framed(files: Iterable[Upload]) -> Iterator[bytes]:
    for upload in files:
        content, size, mode, modified = upload.content, upload.size, 0o600, time.time()
        if isinstance(content, Path):
            mode, modified = stat.S_IMODE(content.stat().st_mode), int(content.stat().st_mtime)
        header = {"name": upload.name, "offset": upload.offset, "size": size}
        yield json.dumps({**header, "mode": mode | 0o600, "time": modified}).encode() + b"\n"
        with io.BytesIO(content) if isinstance(content, bytes) else open(content, "rb") as file:
            file.seek(upload.offset)
            while size:
                if not (data := file.read(min(size, BLOCK // 2))):
                    raise OSError(0, "it shrank while it was being sent", str(content))
                size -= len(data)
                yield data


def _batched(chunks: Iterable[bytes], sent: Callable[[int], object]) -> Iterator[bytes]:
    held = b""
    for chunk in chunks:
        held = held + chunk if held else chunk
        if len(held) >= BLOCK // 8:
            yield held
            sent(len(held))
            held = b""
    yield held


def read_exactly(stream: IO[bytes], size: int) -> Iterator[bytes]:
    """Yield the stream's next `size` bytes in blocks. Raises EOFError if it ends sooner."""
    while size > 0:
        if not (data := stream.read(min(size, BLOCK))):
            raise EOFError("it was cut off")
        size -= len(data)
        yield data
