"""A sweep's table. Its chart is drawn from its members' own topics."""

from __future__ import annotations

from typing import Any

from ..api.results import comparison
from ..api.sweep import headline
from ..store.jobs import NoSuchJobError
from .board import Board


def sweep_summary(rows: list[comparison.Row]) -> str:
    return f"{headline(rows)}\n%preempt show {rows[0]['sweep']['id']}"


def _members(board: Board, sweep_id: str) -> list[dict[str, Any]]:
    ids = [job_id for job_id in board.store.ids() if job_id[:-3] == sweep_id]
    if not (found := [now for i in ids if (now := board.row(i)["status"])["sweep"]]):
        raise NoSuchJobError("There is no sweep with this id.")
    return found


class Table:
    def __init__(self, board: Board, sweep_id: str) -> None:
        self._board = board
        self._id = sweep_id
        self._numbers: dict[str, tuple[object, dict[str, Any]]] = {}

    def read(self) -> dict[str, Any]:
        rows = [
            {**now, "numbers": self._numbers_of(now)} for now in _members(self._board, self._id)
        ]
        shown = ("id", "name", "state", "message", "progress", "sweep", "numbers")
        return {
            "members": [{key: row[key] for key in shown} for row in rows],
            "metrics": comparison.columns(rows),
            "warnings": comparison.warnings(rows),
            "summary": sweep_summary(rows),
        }

    def _numbers_of(self, now: dict[str, Any]) -> dict[str, Any]:
        job, stamp = now["id"], (now["state"], now["progress"])
        if self._numbers.get(job, [None])[0] != stamp:
            folder = self._board.store.folder(job)
            self._numbers[job] = stamp, comparison.numbers(folder, self._board.reports(job))
        return self._numbers[job][1]
