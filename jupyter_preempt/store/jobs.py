"""The jobs of one user: a folder each, under `JUPYTER_PREEMPT_HOME`."""

from __future__ import annotations

import contextlib
import os
import shutil
import uuid
from collections.abc import Callable, Iterator
from pathlib import Path

from jupyter_core.paths import jupyter_data_dir

from ..formats.atomic_files import sync_folder
from ..formats.bundle import Bundle, checkpoints_in
from ..formats.disk_usage import unshared_bytes
from ..formats.errors import PreemptError
from ..formats.json_files import read_json, write_json
from ..formats.run_layout import RunLayout
from ..formats.sweep_ids import sweep_id_of
from ..model.records import JobRecord
from .locks import locked
from .private import Private, remove_private

_RECORD = "job.json"


class NoSuchJobError(PreemptError):
    """The job does not exist, or has been removed."""


class JobFolder:
    """The paths in one job's folder: its attempts, its bundle and its checkpoints."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.layout = RunLayout(path)
        self.bundle = Bundle(path / "bundle")
        self.checkpoints = checkpoints_in(path)


class Store:
    """Creates, reads, writes and removes jobs' records.

    Any number of processes may use a store at once, also on NFS. `active/` has an empty marker for
    each job that the supervisor has to look at.
    """

    def __init__(self, root: Path | None = None) -> None:
        given = (
            root or os.environ.get("JUPYTER_PREEMPT_HOME") or Path(jupyter_data_dir(), "preempt")
        )
        self.root = Path(given).expanduser().resolve()
        self.active_folder = self.root / "active"

    def prepare(self) -> None:
        """Create the store's folders if they are missing."""
        try:
            self.root.mkdir(mode=0o700, parents=True, exist_ok=True)
            for name in ("jobs", "active", "secrets", "staging", "supervisors"):
                (self.root / name).mkdir(mode=0o700, exist_ok=True)
        except OSError as error:
            raise PreemptError(
                f"Cannot use {self.root} for jobs: {error.strerror}. Point JUPYTER_PREEMPT_HOME at "
                "a folder that you can write to."
            ) from None

    def folder(self, job_id: str) -> JobFolder:
        """The folder of a job, whether or not it exists."""
        return JobFolder(self.root / "jobs" / job_id)

    def private_file(self, job_id: str) -> Path:
        """The path of the file with a job's secrets."""
        return self.root / "secrets" / f"{job_id}.json"

    def private(self, job_id: str) -> Private:
        """Read the job's secrets and the environment that it inherits."""
        return Private.read(self.private_file(job_id))

    def create(
        self, record: JobRecord, private: Private, fill: Callable[[JobFolder], None]
    ) -> None:
        """Add a job, whose files `fill` writes. It appears whole or not at all."""
        self.prepare()
        staged = self.root / "staging" / record.id
        try:
            staged.mkdir()
            fill(JobFolder(staged))
            write_json(staged / _RECORD, record.model_dump(mode="json"))
            private.write(self.private_file(record.id))
            with locked(self.root / "lock"):
                self._mark(record)
                staged.rename(self.folder(record.id).path)
            sync_folder(self.root / "jobs")
        except BaseException as error:
            shutil.rmtree(staged, ignore_errors=True)
            if not self.folder(record.id).path.exists():
                self.private_file(record.id).unlink(missing_ok=True)
            if isinstance(error, OSError):
                raise PreemptError(
                    f"Cannot write the job to {self.root}: {error}. Nothing was queued."
                ) from None
            raise

    def stamp(self, job_id: str) -> str:
        """A text that changes whenever the job's record does, without reading the record."""
        with contextlib.suppress(OSError):
            status = os.stat(f"{self.root}/jobs/{job_id}/{_RECORD}")
            return f"{status.st_ino} {status.st_mtime_ns} {status.st_size}"
        return uuid.uuid4().hex

    def read(self, job_id: str) -> JobRecord:
        """Read a job's record. Raises if it is gone or damaged."""
        path = self.folder(job_id).path / _RECORD
        try:
            return JobRecord.model_validate(read_json(path))
        except (FileNotFoundError, NotADirectoryError):
            raise NoSuchJobError(f"Job {job_id} has been removed.") from None
        except ValueError:
            raise PreemptError(
                f"{path} is damaged. The job's checkpoints are still there, and "
                f"`python {path.parent}/bundle/job.py --run {path.parent}` resumes it by hand."
            ) from None

    @contextlib.contextmanager
    def holding(self, job_id: str) -> Iterator[JobRecord]:
        """Lock a job's record and yield it, so that it can be changed with `write` in the block."""
        self.read(job_id)
        with locked(self.folder(job_id).path / "lock"):
            yield self.read(job_id)

    def write(self, record: JobRecord) -> JobRecord:
        """Replace a job's record, and keep its marker in `active/` in step."""
        if record.active:
            self._mark(record)
        write_json(self.folder(record.id).path / _RECORD, record.model_dump(mode="json"))
        if not (record.active or record.announcement):
            self.unmark(record.id)
        return record

    def _mark(self, record: JobRecord) -> None:
        """Mark a job as active.

        This comes before its record is written, so no crash can hide a job.
        """
        (self.active_folder / record.id).touch()
        self.wake()

    def wake(self) -> None:
        """Have the supervisor look at once."""
        os.utime(self.active_folder)

    def note_viewer(self) -> None:
        """Note that somebody is following a log, so that remote logs are fetched more often."""
        with contextlib.suppress(OSError):
            (self.root / "viewed").touch()

    def last_viewed(self) -> float:
        """When somebody last followed a log, or 0."""
        with contextlib.suppress(OSError):
            return (self.root / "viewed").stat().st_mtime
        return 0.0

    def unmark(self, job_id: str) -> None:
        """Remove a job's marker from `active/`."""
        (self.active_folder / job_id).unlink(missing_ok=True)

    def drop_if_orphaned(self, job_id: str) -> None:
        """Remove the marker of a job whose submit was cut off."""
        with locked(self.root / "lock"):
            if not self.folder(job_id).path.exists():
                self.unmark(job_id)

    def ids(self) -> list[str]:
        """The ids of all jobs, sorted."""
        return _listing(self.root / "jobs")

    def active_ids(self) -> list[str]:
        """The ids of the jobs that are marked as active, sorted."""
        return _listing(self.active_folder)

    def active(self) -> Iterator[JobRecord]:
        """Read the records of the jobs that are marked as active."""
        for job_id in self.active_ids():
            with contextlib.suppress(PreemptError):  # `all` tells of those that cannot be read.
                yield self.read(job_id)

    def all(self, unreadable: Callable[[str], object] = lambda text: None) -> list[JobRecord]:
        """Read every record, newest first. `unreadable` is told of each damaged one."""
        found = []
        for job_id in self.ids():
            try:
                found.append(self.read(job_id))
            except NoSuchJobError:
                continue
            except PreemptError as error:
                unreadable(str(error))
        return sorted(found, key=lambda record: record.created, reverse=True)

    def member_ids(self, sweep_id: str) -> list[str]:
        """The ids that have the form of this sweep's members, in order."""
        return [job_id for job_id in self.ids() if sweep_id_of(job_id) == sweep_id]

    def members(self, sweep_id: str) -> list[JobRecord]:
        """Read the records of a sweep's members, in order. Empty if there is no such sweep."""
        found = []
        for job_id in self.member_ids(sweep_id):
            with contextlib.suppress(NoSuchJobError):
                found.append(self.read(job_id))
        return [job for job in found if job.sweep]

    def remove(self, job_id: str) -> int:
        """Delete a job's folder and secrets. Returns the bytes that this has freed."""
        aside = self.root / "staging" / uuid.uuid4().hex
        self.folder(job_id).path.rename(aside)
        remove_private(self.private_file(job_id))
        self.unmark(job_id)
        freed = unshared_bytes(str(aside))
        shutil.rmtree(aside, ignore_errors=True)
        return freed


def _listing(folder: Path) -> list[str]:
    try:
        return sorted(name for name in os.listdir(folder) if not name.startswith("."))
    except (FileNotFoundError, NotADirectoryError):
        return []
