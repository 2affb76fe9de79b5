"""The table of a sweep's card. Its chart is drawn from the members' own topics."""

from __future__ import annotations

from ..api.results import comparison
from ..api.sweep import headline
from ..formats.errors import DamagedFileError
from ..model.status import JobStatus, MemberStatus
from ..store.jobs import NoSuchJobError
from ..store.last_values import LastValues
from .board import Board
from .messages import SweepMember, SweepTable


def sweep_summary(rows: list[MemberStatus]) -> str:
    """Two lines of text about a sweep, which a saved notebook shows in place of the card."""
    return f"{headline(rows)}\n%preempt show {comparison.membership(rows[0])['id']}"


class Table:
    """Builds a sweep's table. A member's metrics are read again only when it has advanced."""

    def __init__(self, board: Board, sweep_id: str) -> None:
        self._board = board
        self._id = sweep_id
        self._numbers: dict[str, tuple[object, dict[str, float | None]]] = {}
        self._readers: dict[str, LastValues] = {}

    def read(self) -> SweepTable:
        """The table as it is now."""
        statuses, damaged = [], []
        for job_id in self._board.store.member_ids(self._id):
            try:
                statuses.append(self._board.row(job_id)["status"])
            except DamagedFileError as error:
                damaged.append(str(error))
        rows = [self._with_numbers(status) for status in statuses if status["sweep"]]
        if not rows:
            raise NoSuchJobError("There is no sweep with this id.")
        return {
            "members": list(map(_member, rows)),
            "metrics": comparison.columns(rows),
            "warnings": [*damaged, *comparison.warnings(rows)],
            "summary": sweep_summary(rows),
        }

    def _with_numbers(self, status: JobStatus) -> MemberStatus:
        job_id = status["id"]
        stamp = status["state"], status["progress"]
        if job_id not in self._numbers or self._numbers[job_id][0] != stamp:
            if job_id not in self._readers:
                self._readers[job_id] = LastValues(self._board.store.folder(job_id).layout)
            found = comparison.numbers(self._readers[job_id], self._board.reports(job_id))
            self._numbers[job_id] = stamp, found
        return {**status, "numbers": self._numbers[job_id][1]}


def _member(row: MemberStatus) -> SweepMember:
    return {
        "id": row["id"],
        "name": row["name"],
        "state": row["state"],
        "message": row["message"],
        "progress": row["progress"],
        "sweep": comparison.membership(row),
        "numbers": row["numbers"],
    }
