"""The jobs of one user: a folder each, under `JUPYTER_PREEMPT_HOME`."""

from __future__ import annotations

import contextlib
import errno
import os
import shutil
import time
import uuid
from collections.abc import Callable, Iterator
from pathlib import Path

from jupyter_core.paths import jupyter_data_dir

from ..formats.atomic_files import sync_folder
from ..formats.bundle import Bundle, checkpoints_in
from ..formats.disk_usage import unshared_bytes
from ..formats.errors import DamagedFileError, PreemptError
from ..formats.json_files import checking, read_json, write_json
from ..formats.run_layout import RunLayout
from ..formats.sweep_ids import sweep_id_of
from ..model.disks import DiskError, disk_error, is_about_the_disk, probe, writing_to
from ..model.records import CANCELLED, Ending, JobRecord, changed
from ..model.spare_copies import write_spare
from . import cancel_marks
from .cancel_marks import Mark
from .index_file import read_index
from .locks import locked, locked_if_possible
from .private import Private, remove_private
from .salvage import Salvaged, salvage

_RECORD = "job.json"
_ELSEWHERE = "point JUPYTER_PREEMPT_HOME at another disk"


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
            raise disk_error(error, self.root, "keep jobs in", _ELSEWHERE) from None

    def trouble(self) -> DiskError | None:
        """Why nothing can be written to the store at present, if that is so."""
        return probe(self.root / "supervisors", named=self.root)

    def require_room(self) -> None:
        """Raise unless a new job could be written."""
        self.prepare()
        if trouble := probe(self.root / "staging", self.root, _ELSEWHERE):
            raise DiskError(f"{trouble} Nothing was queued.")

    def explain(self, error: PreemptError | OSError) -> str:
        """An error's text for the user. If a disk is its cause, the text names that."""
        if isinstance(error, PreemptError):
            return str(error)
        path = Path(error.filename) if isinstance(error.filename, str) else None
        if is_about_the_disk(error):
            if path and not (isinstance(error, PermissionError) and os.path.exists(path)):
                return str(disk_error(error, path.parent))
            if not path and (trouble := self.trouble()):  # A failed `write` names no file.
                return str(trouble)
        return f"{path or 'A file'}: {error.strerror or error}."

    def record_file(self, job_id: str) -> Path:
        """The path of a job's record."""
        return self.root / "jobs" / job_id / _RECORD

    def folder(self, job_id: str) -> JobFolder:
        """The folder of a job, whether or not it exists."""
        return JobFolder(self.root / "jobs" / job_id)

    def private_file(self, job_id: str) -> Path:
        """The path of the file with a job's secrets."""
        return self.root / "secrets" / f"{job_id}.json"

    def private(self, job_id: str) -> Private:
        """Read the job's secrets and the environment that it inherits."""
        return Private.read(self.private_file(job_id))

    def private_or_none(self, job_id: str) -> Private:
        """Like `private`, but a damaged file counts as none. This is not for starting the job."""
        try:
            return self.private(job_id)
        except (DamagedFileError, OSError):
            return Private({}, dict(os.environ))

    def create(
        self, record: JobRecord, private: Private, fill: Callable[[JobFolder], None]
    ) -> None:
        """Add a job, whose files `fill` writes. It appears whole or not at all."""
        self.prepare()
        staged = self.root / "staging" / record.id
        try:
            staged.mkdir()
            fill(JobFolder(staged))
            content = record.model_dump(mode="json")
            write_json(staged / _RECORD, content)
            write_spare(staged / _RECORD, content)
            private.write(self.private_file(record.id))
            with locked(self.root / "lock"):
                self._mark(record)
                staged.rename(self.folder(record.id).path)
            sync_folder(self.root / "jobs")
        except BaseException as error:
            shutil.rmtree(staged, ignore_errors=True)
            if not self.folder(record.id).path.exists():
                with contextlib.suppress(OSError):
                    remove_private(self.private_file(record.id))
                    self.unmark(record.id)
            if isinstance(error, OSError):
                text = f"Cannot write the job to {self.root}: {error}."
                if is_about_the_disk(error) and not isinstance(error, PermissionError):
                    text = str(disk_error(error, self.root, "write the job to", _ELSEWHERE))
                raise PreemptError(f"{text} Nothing was queued.") from None
            raise

    def stamp(self, job_id: str) -> str:
        """A text that changes whenever the job's record does, without reading the record."""
        with contextlib.suppress(OSError):
            status = os.stat(f"{self.root}/jobs/{job_id}/{_RECORD}")
            return f"{status.st_ino} {status.st_mtime_ns} {status.st_size}"
        return uuid.uuid4().hex

    def read(self, job_id: str) -> JobRecord:
        """Read a job's record, with any cancel that it had no room for. Raises if gone or damaged."""
        path = self.record_file(job_id)
        try:
            with checking(path):
                record = JobRecord.model_validate(read_json(path))
                if record.id != job_id:
                    raise ValueError
        except (OSError, DamagedFileError) as error:
            if isinstance(error, FileNotFoundError | NotADirectoryError):
                if not path.parent.is_dir():
                    raise NoSuchJobError(f"Job {job_id} has been removed.") from None
            elif isinstance(error, OSError):  # It may be whole, so nothing may replace it.
                raise PreemptError(f"Cannot read {path}: {error.strerror}.") from None
            raise self._damaged(job_id) from None
        mark = cancel_marks.mark_of(path) if record.active else None
        if mark is None:
            return record
        ending = Ending(state=CANCELLED, asked=time.time(), done=mark is Mark.DONE)
        return changed(record, ending=ending)

    def _damaged(self, job_id: str) -> DamagedFileError:
        entry = read_index(self.root).get(job_id)
        return DamagedFileError(
            f"The record of job {entry.name if entry else job_id} is damaged: "
            f"{self.record_file(job_id)}. `preempt pull {job_id}` still gives its work, `cancel` "
            "ends it and mends the record if it can, and `rm --force` removes it."
        )

    def read_or_salvage(self, job_id: str) -> JobRecord:
        """Like `read`, but a damaged record gives a `Salvaged` one."""
        try:
            return self.read(job_id)
        except DamagedFileError:
            return salvage(self.record_file(job_id), (self.active_folder / job_id).exists())

    @contextlib.contextmanager
    def holding(self, job_id: str) -> Iterator[JobRecord]:
        """Lock a job's record and yield it, so that it can be changed with `write` in the block."""
        self.read(job_id)
        folder = self.folder(job_id).path
        with contextlib.ExitStack() as stack:
            with writing_to(folder):
                stack.enter_context(locked(folder / "lock"))
            yield self.read(job_id)

    @contextlib.contextmanager
    def holding_if_possible(self, job_id: str) -> Iterator[JobRecord]:
        """Like `holding`, but it salvages a damaged record, and needs no disk that can be written."""
        self.read_or_salvage(job_id)
        with locked_if_possible(self.folder(job_id).path / "lock"):
            yield self.read_or_salvage(job_id)

    def write(self, record: JobRecord) -> JobRecord:
        """Replace a job's record, and keep its marker in `active/` in step."""
        assert not isinstance(record, Salvaged)
        path = self.record_file(record.id)
        with writing_to(path.parent):
            if record.active:
                self._mark(record)
            content = record.model_dump(mode="json")
            write_json(path, content)
            write_spare(path, content)
            if not (record.active or record.announcement):
                self.unmark(record.id)
        cancel_marks.forget(path)
        return record

    def mend(self, record: JobRecord) -> None:
        """Write a record in place of a damaged one, which is kept beside it."""
        path = self.record_file(record.id)
        with writing_to(path.parent), contextlib.suppress(FileNotFoundError):
            path.rename(path.with_name(f"job.damaged-{uuid.uuid4().hex[:8]}"))
        self.write(JobRecord.model_validate(record.model_dump()))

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
        """Read the records of a sweep's members, in order, salvaging any that is damaged."""
        found = []
        for job_id in self.member_ids(sweep_id):
            with contextlib.suppress(NoSuchJobError):
                found.append(self.read_or_salvage(job_id))
        return [job for job in found if job.sweep]

    def remove(self, job_id: str) -> int:
        """Delete a job's folder and secrets. Returns the bytes that this has freed."""
        folder = self.folder(job_id).path
        # With no room even for a name, it is deleted where it is. If that is cut off, what is left
        # is a damaged job, which can be removed again.
        with contextlib.suppress(OSError):
            folder = folder.rename(self.root / "staging" / uuid.uuid4().hex)
        freed = unshared_bytes(str(folder))
        failures: list[BaseException] = []
        try:
            remove_private(self.private_file(job_id))
        except OSError as error:
            failures.append(error)
        shutil.rmtree(folder, onerror=lambda call, path, info: failures.append(info[1]))
        # NFS keeps a file, and so its folder, for as long as some process has it open.
        harmless = errno.ENOENT, errno.EBUSY, errno.ENOTEMPTY
        for failure in (f for f in failures if isinstance(f, OSError) and f.errno not in harmless):
            left = folder if folder.exists() else self.private_file(job_id)
            raise disk_error(failure, left, "delete")
        with contextlib.suppress(OSError):  # The supervisor drops a marker that has no job.
            self.unmark(job_id)
        cancel_marks.forget(self.record_file(job_id))
        return freed


def _listing(folder: Path) -> list[str]:
    try:
        return sorted(name for name in os.listdir(folder) if not name.startswith("."))
    except (FileNotFoundError, NotADirectoryError):
        return []
