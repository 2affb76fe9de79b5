"""The topics that one connection follows, each of which is sent when it changes.

A topic's key is its kind, then a slash and a job's id, as in `log/3f2a91c0`. `messages` has the
types of the values.
"""

from __future__ import annotations

import re
import time
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any, Literal

from ..formats.errors import PreemptError
from ..store.jobs import NoSuchJobError
from . import files, lines
from .board import Board
from .charts import Charts
from .displays import Displays
from .messages import JobListUpdate, JobRow, News
from .sweeps import Table

TICK = 0.04
_MOST_TOPICS = 500
_CARD_LINES = 6
_LOG_TOPICS = ("log", "tail")
# A server reads each lane in a thread of its own, so that a long list holds up no log or card.
Lane = Literal["quick", "slow"]
ReadNews = Callable[[], Any]  # Returns a topic's new value, or None if it has not changed.


def checked_id(job_id: Any) -> str:
    """Return an id from a request. Raises unless it has an id's form, so it is safe in a path."""
    if not (isinstance(job_id, str) and re.fullmatch(r"[0-9a-f]{1,32}", job_id)):
        raise NoSuchJobError("There is no job with this id.")
    return job_id


def _on_change(read: Callable[[], Any]) -> ReadNews:
    told = None

    def news() -> Any:
        nonlocal told
        before = told
        told = read()
        return None if told == before else told

    return news


def _jobs(board: Board) -> ReadNews:
    told: dict[str, JobRow] | None = None
    unreadable: list[str] = []

    def news() -> JobListUpdate | None:
        nonlocal told, unreadable
        before, unreadable_before = told, unreadable
        told = board.rows()
        unreadable = list(board.unreadable.values())
        known = before or {}
        rows = [row for job, row in told.items() if known.get(job) != row]
        gone = list(known.keys() - told.keys())
        if before is None or rows or gone or unreadable != unreadable_before:
            return {"whole": before is None, "rows": rows, "gone": gone, "unreadable": unreadable}
        return None

    return news


@dataclass
class _Topic:
    news: ReadNews
    every: float
    due: float = 0.0
    trouble: str = ""


class Feed:
    """Reads the topics of one page or widget, each at its own interval."""

    def __init__(self, board: Board) -> None:
        self._board = board
        self._topics: dict[str, _Topic | None] = {}
        self._housekept = 0.0

    def follow(self, keys: Iterable[str], afresh: Iterable[str] = ()) -> None:
        """Follow these topics and no others.

        Those in `afresh` are sent from their beginning again.
        """
        again = set(afresh)
        wanted = list(keys)[:_MOST_TOPICS]
        self._topics = {key: None if key in again else self._topics.get(key) for key in wanted}

    def _open(self, key: str) -> _Topic:
        board = self._board
        store = self._board.store
        kind, _, job = key.partition("/")
        if kind == "jobs":
            return _Topic(_jobs(board), 0.5)
        if kind == "sweep":
            return _Topic(_on_change(Table(board, checked_id(job)).read), 1)
        layout = store.folder(store.read_or_salvage(checked_id(job)).id).layout
        match kind:
            case "job":
                return _Topic(_on_change(lambda: board.row(job)), 0.25)
            case "log" | "tail":
                count = lines.PAGE if kind == "log" else _CARD_LINES
                return _Topic(lines.Tail(layout, count, heeds_clears=kind == "tail").news, 0)
            case "outputs":
                return _Topic(Displays(layout, board.reports(job)).news, 0.3)
            case "charts":
                return _Topic(Charts.of(store, job, board.reports(job)).news, 1)
            case "files":
                return _Topic(files.FileList(board.reports(job)).news, 1)
        raise PreemptError("This page is from another release of jupyter-preempt. Reload it.")

    def news(self, lane: Lane | None = None) -> list[News]:
        """Read the topics that are due, of one lane or of both, and return what has changed."""
        topics = self._topics  # `follow` may replace it from another thread.
        if not topics:
            return []
        active = set(self._board.store.active_ids())
        found = []
        for key, topic in list(topics.items()):
            is_due = topic is None or time.monotonic() >= topic.due
            if (
                is_due
                and lane in (None, _lane_of(key))
                and (news := self._read(topics, key, active))
            ):
                found.append(news)
        if lane != "slow" and time.monotonic() - self._housekept > 3:
            self._housekept = time.monotonic()
            self._board.keep_supervised()
            if any(key.startswith(_LOG_TOPICS) for key in topics):
                self._board.store.note_viewer()
        return found

    def _read(self, topics: dict[str, _Topic | None], key: str, active: set[str]) -> News | None:
        """Read one topic, and set when it is due again: the later, the longer this has taken."""
        topic = topics[key]
        began = time.monotonic()
        # A busy cell makes each read wait for the interpreter, which is no reason to read less.
        clock = time.thread_time if key.startswith(_LOG_TOPICS) else time.monotonic
        before = clock()
        try:
            if topic is None or topic.trouble:
                topic = topics[key] = self._open(key)
            value = topic.news()
        except (PreemptError, OSError) as error:
            topics[key] = _Topic(lambda: None, 0, began + 5, str(error))
            return {"key": key, "error": str(error), "gone": isinstance(error, NoSuchJobError)}
        job_id = key.partition("/")[2]
        every = topic.every if not job_id or job_id in active else 1
        topic.due = began + max(every, 4 * (clock() - before))
        return None if value is None else {"key": key, "value": value}


def _lane_of(key: str) -> Lane:
    return "quick" if key.startswith((*_LOG_TOPICS, "job/")) else "slow"
