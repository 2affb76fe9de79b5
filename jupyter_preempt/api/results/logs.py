"""Reads a job's output."""

from __future__ import annotations

import bisect
import codecs
import contextlib
import io
import os
import re
import time
from collections.abc import Iterator

from ...formats.errors import PreemptError
from ...formats.run_layout import RunLayout
from ...runner.launcher.output import times_of
from ..status.status_text import plain_text


class LogReader:
    """Follows a job's log through its attempts, as plain text."""

    def __init__(
        self, layout: RunLayout, attempt: int | None = None, rank: int = 0, timestamps: bool = False
    ) -> None:
        numbers = layout.attempt_numbers()
        if attempt is not None and attempt not in numbers:
            known = f"Its attempts are 1 to {numbers[-1]}." if numbers else "It has not started."
            raise PreemptError(f"The job has no attempt {attempt}. {known}")
        self._layout = layout
        self._only = attempt
        self._rank = rank
        self._timestamps = timestamps
        self._number = attempt or 1
        self._offset = 0
        self._mid_line = False
        self._decoder = codecs.getincrementaldecoder("utf-8")("replace")

    def read(self) -> Iterator[str]:
        """Yield the text that has been written since the last call."""
        while True:
            more = self._only is None and self._layout.superseded(self._number)
            with (
                contextlib.suppress(FileNotFoundError, IsADirectoryError),
                open(self._layout.log(self._number, self._rank), "rb") as file,
            ):
                file.seek(self._offset)
                end = os.fstat(file.fileno()).st_size  # What comes later may have later marks.
                marks = self._marks() if self._timestamps else []
                while data := file.read(max(0, min(1 << 20, end - self._offset))):
                    start = self._offset
                    self._offset = self._offset + len(data)
                    data = self._stamped(data, start, marks) if marks else data
                    self._mid_line = not data.endswith(b"\n")
                    yield plain_text(self._decoder.decode(data))
            if not more:
                return
            self._number = self._number + 1
            self._offset = 0
            self._decoder.reset()
            newline = "\n" if self._mid_line else ""
            yield f"{newline}--- attempt {self._number} ---\n"
            self._mid_line = False

    def _marks(self) -> list[tuple[int, bytes]]:
        marks = [(0, b"-".ljust(20))]  # A job from before times were kept has none.
        with contextlib.suppress(FileNotFoundError):
            text = times_of(self._layout.log(self._number, self._rank)).read_bytes()
            marks += [
                (int(start), time.strftime("%Y-%m-%dT%H:%M:%SZ", time.gmtime(int(second))).encode())
                for start, second in re.findall(rb"^(\d{1,15}) (\d{1,11})\n", text, re.MULTILINE)
            ]
        return marks

    def _stamped(self, data: bytes, offset: int, marks: list[tuple[int, bytes]]) -> bytes:
        parts: list[bytes] = []
        for line in io.BytesIO(data):
            if parts or not self._mid_line:
                parts.append(marks[bisect.bisect_right(marks, (offset, b"~")) - 1][1] + b" ")
            parts.append(line)
            offset += len(line)
        return b"".join(parts)
