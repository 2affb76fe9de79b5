"""The state of all jobs, read once for any number of views."""

from __future__ import annotations

import contextlib
import json
import math
import threading
import time
from collections.abc import Sequence

from .. import __version__
from ..api.status import describe, status_text
from ..formats.atomic_files import replacing
from ..formats.attempt_report import AttemptReport
from ..formats.errors import PreemptError
from ..model import records
from ..model.records import JobRecord
from ..model.status import JobStatus
from ..store.jobs import NoSuchJobError, Store
from ..store.reports import Reports
from ..supervisor.daemon import ensure_running
from .messages import JobRow

_REREAD_AFTER = 0.2
_FULL_SCAN = 3.0  # A job that has ended seldom changes without becoming active.
_CACHE_VERSION = f"{__version__} 4"  # Raise the number when a row's fields change.


class Board:
    """Caches a row for each job. Those of ended jobs are kept in `listing.json`.

    Building a row reads all of a job's events, which may be long.
    """

    def __init__(self, store: Store) -> None:
        self.store = store
        self.unreadable: dict[str, str] = {}
        self._lock = threading.RLock()
        self._cache = store.root / "listing.json"
        self._ended: dict[str, tuple[str, JobRow]] | None = None  # With its record's stamp.
        self._unsaved = False
        self._active: dict[str, tuple[float, JobRow]] = {}
        self._reports: dict[str, Reports] = {}
        self._scanned = -math.inf

    def rows(self) -> dict[str, JobRow]:
        """The rows of all jobs by id, newest first. Errors in reading are left in `unreadable`."""
        with self._lock:
            now = time.monotonic()
            full = now - self._scanned > _FULL_SCAN
            marked = set(self.store.active_ids())
            ended = self._load()
            found = {}
            self.unreadable = {}
            for job_id in self.store.ids():
                try:
                    settled = job_id in ended and job_id not in marked and not full
                    found[job_id] = ended[job_id][1] if settled else self.row(job_id)
                except NoSuchJobError:
                    continue
                except (PreemptError, OSError) as error:
                    self.unreadable[job_id] = self.store.explain(error)
            if full:
                self._scanned = now
                self._save(found)
        return dict(sorted(found.items(), key=lambda pair: -pair[1]["status"]["created"]))

    def row(self, job_id: str) -> JobRow:
        """The row of one job. Raises if it cannot be read."""
        with self._lock:
            stamp = self.store.stamp(job_id)
            ended = self._load()
            now = time.monotonic()
            if job_id in ended and ended[job_id][0] == stamp:
                return ended[job_id][1]
            if job_id in self._active and now - self._active[job_id][0] < _REREAD_AFTER:
                return self._active[job_id][1]
            job = self.store.read(job_id)
            reports = self.reports(job_id)
            row = _row(job, describe.describe(job, self.store.folder(job_id), reports), reports)
            if job.active:
                ended.pop(job_id, None)
                self._active[job_id] = now, row
                self._reports[job_id] = reports
            else:
                self._active.pop(job_id, None)
                self._reports.pop(job_id, None)
                ended[job_id] = stamp, row
                self._unsaved = True
            return row

    def reports(self, job_id: str) -> Reports:
        """A reader of the job's reports. That of an active job is shared."""
        return self._reports.get(job_id) or Reports(self.store.folder(job_id))

    def keep_supervised(self) -> None:
        """Start a supervisor if a job needs one, ignoring errors."""
        with contextlib.suppress(OSError, PreemptError):
            ensure_running(self.store)

    def _load(self) -> dict[str, tuple[str, JobRow]]:
        if self._ended is None:
            self._ended = {}
            with contextlib.suppress(OSError, ValueError, KeyError, TypeError):
                stored = json.loads(self._cache.read_bytes())
                if stored["for"] == [_CACHE_VERSION, str(self.store.root)]:
                    self._ended = dict(stored["rows"])
        return self._ended

    def _save(self, present: dict[str, JobRow]) -> None:
        kept = {job_id: entry for job_id, entry in self._load().items() if job_id in present}
        if self._unsaved or len(kept) < len(self._load()):
            content = {"for": [_CACHE_VERSION, str(self.store.root)], "rows": kept}
            with contextlib.suppress(OSError), replacing(self._cache, 0o600) as file:
                file.write(json.dumps(content).encode())
        self._ended = kept
        self._unsaved = False


def _row(job: JobRecord, status: JobStatus, reports: Reports) -> JobRow:
    attempts = reports.attempts()
    remaining = None
    if job.state == records.RUNNING:
        remaining = describe.seconds_left(job, status["progress"], attempts)
    return {
        "status": status,
        "notebook": job.notebook,
        "cell": job.cell_id,
        "evictions": status_text.evictions(status),
        "remaining": remaining,
        "unsynced_since": _unsynced_since(status, attempts) if job.active else None,
        "summary": summary(status),
    }


def summary(status: JobStatus) -> str:
    """A few lines of text about a job, which a saved notebook shows in place of the card."""
    count = status_text.evictions(status)
    lines = [status_text.headline(status), *status["message"][:500].splitlines()[:4]]
    lines += [f"{status['protection']}."] if status["protection"] else []
    if status["attempts"]:
        lines.append(f"Evictions: {count}. Safe checkpoint: {status_text.checkpoint_text(status)}.")
    verb = "pull" if status["state"] == records.SUCCEEDED else "show"
    return status_text.plain_text("\n".join([*lines, f"%preempt {verb} {status['id']}"]))


def _unsynced_since(status: JobStatus, attempts: Sequence[AttemptReport]) -> float | None:
    """When the oldest checkpoint that is newer than the safe one was written."""
    safe = status["checkpoint"]["safe"]
    safe_step = safe["step"] if safe else -1
    saved = attempts[-1].saved_at if attempts else {}
    stop = attempts[-1].stop if attempts and status["checkpoint"]["is_ahead"] else None
    return min((at for step, at in saved.items() if (step or 0) > safe_step), default=stop)
