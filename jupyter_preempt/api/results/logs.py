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

from ...formats import display_marks
from ...formats.errors import PreemptError
from ...formats.run_layout import RunLayout
from ...runner.launcher.output import times_of
from ..status.status_text import plain_text

_UNFINISHED_CODE = re.compile(r"\x1b(\][^\x07\x1b\n]*|\[[0-9;?]*)?\Z")
_CLEAR = display_marks.CLEAR.encode()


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
        self._cut_off = ""

    @property
    def attempt(self) -> int:
        """The attempt whose text was yielded last."""
        return self._number

    def read(self) -> Iterator[str]:
        """Yield the text that has been written since the last call, with no control codes."""
        return map(plain_text, self.read_with_codes())

    def _whole_codes(self, text: str) -> str:
        """Hold back a control code that a block ends in the middle of."""
        text = self._cut_off + text
        start = _UNFINISHED_CODE.search(text, max(0, len(text) - 40))
        self._cut_off = start[0] if start else ""
        return text[: start.start()] if start else text

    def read_with_codes(self) -> Iterator[str]:
        """Like `read`, for a caller that needs the marks of rich outputs, and makes it plain itself."""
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
                    self._mid_line = not data.removesuffix(_CLEAR).endswith(b"\n")
                    yield self._whole_codes(self._decoder.decode(data))
            if not more:
                return
            self._number = self._number + 1
            self._offset = 0
            self._decoder.reset()
            self._cut_off = ""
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
