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
from ..formats.disk_usage import unshared_bytes
from ..formats.errors import PreemptError
from ..model import records
from ..model.records import JobRecord
from ..model.status import JobStatus
from ..store.jobs import JobFolder, NoSuchJobError, Store
from ..store.last_values import newest_metric
from ..store.reports import Reports
from ..supervisor.daemon import ensure_running
from .messages import JobRow

_REREAD_AFTER = 0.2
_RECOUNT_AFTER = 20.0
_FULL_SCAN = 3.0  # A job that has ended seldom changes without becoming active.
_CACHE_VERSION = f"{__version__} 5"  # Raise the number when a row's fields change.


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
        self._sizes: dict[str, tuple[float, int]] = {}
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
            row = _row(job, self.store.folder(job_id), reports, self._disk_use(job))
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

    def _disk_use(self, job: JobRecord) -> int:
        """Counting takes a walk through the job's folder, so an active job's is not repeated soon."""
        counted, size = self._sizes.pop(job.id, (-math.inf, 0))
        if not job.active or time.monotonic() - counted > _RECOUNT_AFTER:
            counted = time.monotonic()
            with contextlib.suppress(OSError):  # A running job removes files.
                size = unshared_bytes(str(self.store.folder(job.id).path))
        if job.active:
            self._sizes[job.id] = counted, size
        return size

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


def _row(job: JobRecord, folder: JobFolder, reports: Reports, disk: int) -> JobRow:
    status, attempts = describe.describe(job, folder, reports), reports.attempts()
    metric = newest_metric(folder.layout)
    remaining = None
    if job.state == records.RUNNING:
        remaining = describe.seconds_left(job, status["progress"], attempts)
    return {
        "status": status,
        "notebook": job.notebook,
        "cell": job.cell_id,
        "evictions": status_text.evictions(status),
        "crashes": status_text.crashes(status),
        "metric": (metric[0][:200], metric[1]) if metric and abs(metric[1]) < 1e300 else None,
        "disk": disk,
        "ports": sorted(map(int, job.forwards)),
        "remaining": remaining,
        "unsynced_since": _unsynced_since(status, attempts) if job.active else None,
        "summary": summary(status),
    }


def summary(status: JobStatus) -> str:
    """A few lines of text about a job, which a saved notebook shows in place of the card."""
    count = status_text.evictions(status)
    lines = [
        status_text.headline(status),
        *(line[:200] for line in status_text.failure_lines(status)[:4]),
    ]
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
