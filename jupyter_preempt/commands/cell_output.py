"""Shows a job's output in the running cell, as that would have shown it: text, plots and tables."""

from __future__ import annotations

import uuid
from collections import deque
from typing import Any, NamedTuple

from IPython.display import clear_output, display, update_display

from ..formats import display_marks
from ..formats.event_log import read_events
from ..formats.events import Displayed
from ..formats.run_layout import RunLayout
from ..views.rich_output import safe_forms
from .output import say

_AT_A_TIME = 1 << 22
_LONGEST_MARK = 1 << 20


class _Place(NamedTuple):
    """Where in the log an output stands."""

    attempt: int
    key: int


class CellOutput:
    """Takes a log with its marks, and puts each output in the place of its text.

    Outputs come through another file, later, and not at all if they are soon cleared. So the log is
    held back at a mark until its output has come, and is split at its clears into frames, of which
    the newest whole one is shown.
    """

    def __init__(self, layout: RunLayout) -> None:
        self._layout = layout
        self._prefix = uuid.uuid4().hex
        self._unparsed = ""
        self._frames: deque[deque[str | _Place]] = deque([deque()])
        self._attempt = 1  # That of the text that came last.
        self._offset = 0
        self._arrived: dict[_Place, dict[str, Any]] = {}
        self._marked: set[int] = set()
        self._shown: set[int] = set()

    def add(self, attempt: int, text: str) -> None:
        """Take more of the log."""
        if attempt != self._attempt:
            self.show(is_complete=True)
            self._attempt, self._offset = attempt, 0
        text, end, frames = self._unparsed + text, 0, self._frames
        for mark in display_marks.MARKED.finditer(text):
            frames[-1].append(text[end : mark.start()])
            end = mark.end()
            if mark[0] == display_marks.CLEAR:
                frames.append(deque())
                continue
            end += text[end : end + 1] == "\n"
            if mark["key"]:
                frames[-1].append(_Place(attempt, int(mark["key"])))
                self._marked.add(int(mark["key"]))
        plain, start, rest = text[end:].partition("\x1b]preempt;")
        is_a_mark = len(rest) < _LONGEST_MARK
        frames[-1].append(plain if is_a_mark else text[end:])
        self._unparsed = start + rest if is_a_mark else ""

    def show(self, is_complete: bool = False) -> None:
        """Show what can be shown. With `is_complete`, no more of this attempt is to come."""
        self._read_outputs()
        frames = self._frames
        whole = [n for n, frame in enumerate(frames) if n and self._is_whole(frame, is_complete)]
        if whole:
            for _ in range(whole[-1]):
                for item in frames.popleft():
                    self._arrived.pop(item, None)  # type: ignore[arg-type]
            self._shown.clear()
            clear_output(wait=True)
        while frames[0] and (is_complete or self._has(frames[0][0])):
            item = frames[0].popleft()
            if isinstance(item, str):
                say(item, end="")
            elif item in self._arrived:
                self._display(item.key, self._arrived.pop(item))
        self._show_updates(is_complete)

    def _has(self, item: str | _Place) -> bool:
        return isinstance(item, str) or item in self._arrived

    def _is_whole(self, frame: deque[str | _Place], is_complete: bool) -> bool:
        has_outputs = all(map(self._has, frame))
        return any(frame) and (has_outputs or (is_complete and frame is self._frames[-1]))

    def _show_updates(self, is_complete: bool) -> None:
        waiting = {item for frame in self._frames for item in frame}
        newest = max(self._marked, default=-1)
        for place in [place for place in self._arrived if place not in waiting]:
            # One that has no mark was first shown by another job, from which this one goes on.
            is_inherited = place.key not in self._marked and (is_complete or place.key < newest)
            if place.key in self._shown or is_inherited:
                self._display(place.key, self._arrived.pop(place))

    def _display(self, key: int, forms: dict[str, Any]) -> None:
        """An output that a resume shows again takes the place of the first."""
        show = update_display if key in self._shown else display
        show(safe_forms(forms), raw=True, display_id=f"{self._prefix}-{key}")
        self._shown.add(key)

    def _read_outputs(self) -> None:
        while True:
            start, path = self._offset, self._layout.displays(self._attempt)
            events, self._offset = read_events(path, start, _AT_A_TIME)
            for _, event in events:
                if isinstance(event, Displayed):
                    self._arrived[_Place(self._attempt, event.key)] = event.forms
            if self._offset == start:
                return
