"""Follows the rich outputs that a job shows at present."""

from __future__ import annotations

import math
from typing import Any

from ..formats.event_log import Event, read_events
from ..formats.events import Cleared, Displayed
from ..formats.run_layout import RunLayout
from ..store.reports import Reports
from .messages import Output, OutputsUpdate
from .rich_output import safe_forms

_MOST = 30
_AT_A_TIME = 1 << 22


class Displays:
    """Replays the attempts' `displays.jsonl`, without what a resume has taken back."""

    def __init__(self, layout: RunLayout, reports: Reports) -> None:
        self._layout = layout
        self._reports = reports
        self._resumes: dict[int, int] = {}
        self._offsets: dict[int, int] = {}
        self._outputs: dict[int, dict[str, Any]] = {}
        self._earlier: set[int] = set()  # Those that are shown no more, for lack of room.
        self._told: dict[int, dict[str, Any]] | None = None

    def news(self) -> OutputsUpdate | None:
        """The keys of the outputs, and the forms of those that have changed. None if none has."""
        attempts = self._reports.attempts()
        resumes = {a.number: a.displayed_before for a in attempts if a.resumed_at is not None}
        if resumes != self._resumes:
            self._resumes, self._offsets, self._outputs, self._earlier = resumes, {}, {}, set()
        for number in resumes:
            self._read(number, min((n for a, n in resumes.items() if a > number), default=math.inf))
        if self._outputs == self._told:
            return None
        told, self._told = self._told or {}, dict(self._outputs)
        changed: list[Output] = [
            {"key": key, "forms": safe_forms(forms)}
            for key, forms in self._outputs.items()
            if told.get(key) != forms
        ]
        return {"keys": sorted(self._outputs), "changed": changed, "earlier": len(self._earlier)}

    def _read(self, attempt: int, first_undone: float) -> None:
        while True:
            start = self._offsets.get(attempt, 0)
            events, self._offsets[attempt] = read_events(
                self._layout.displays(attempt), start, _AT_A_TIME
            )
            for _, event in events:
                self._apply(event, first_undone)
            if self._offsets[attempt] == start:
                return

    def _apply(self, event: Event | None, first_undone: float) -> None:
        if not isinstance(event, Displayed | Cleared) or event.number >= first_undone:
            return
        if isinstance(event, Cleared):
            self._outputs = {
                key: forms for key, forms in self._outputs.items() if key >= event.below
            }
            self._earlier = {key for key in self._earlier if key >= event.below}
            return
        self._outputs[event.key] = event.forms
        if len(self._outputs) > _MOST:
            self._earlier.add(oldest := min(self._outputs))
            del self._outputs[oldest]
