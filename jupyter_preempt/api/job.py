"""`Job`: the public handle on a job."""

from __future__ import annotations

import sys
from pathlib import Path
from typing import Any

from ..formats.errors import PreemptError
from ..model.options import parse_options
from ..model.records import JobRecord
from ..model.status import JobStatus
from ..store.jobs import Store
from ..store.lookup import find_job
from ..store.reports import Reports
from .lifecycle import control, waiting
from .lifecycle.refresh import catch_up, read_supervised
from .lifecycle.resume import resume
from .results import pull
from .results.logs import LogReader
from .status import describe, status_text


class Job:
    """A submitted job. Get one from `%%preempt_submit`, `preempt.job(ref)` or `preempt.jobs()`."""

    def __init__(self, store: Store, record: JobRecord) -> None:
        self._store = store
        self._id = record.id
        self._name = record.name
        self._folder = store.folder(record.id)
        self._reports = Reports(self._folder)

    @property
    def id(self) -> str:
        """The job's id, which is unique."""
        return self._id

    @property
    def name(self) -> str:
        """The job's name, which later jobs may have too."""
        return self._name

    @property
    def state(self) -> str:
        """queued, starting, running, recovering, succeeded, failed, cancelled or stopped."""
        return describe.state_of(self._record(), self._reports)

    def wait(self, timeout: float | None = None) -> str:
        """Block until the job has ended, and return its state. Raises TimeoutError."""
        catch_up(self._store, [self._store.read(self._id)])
        record = waiting.wait_until(self._store, self._id, waiting.has_ended, timeout)
        if not waiting.has_ended(record):
            raise TimeoutError(f"Job {self._name} is still {record.state} after {timeout:g} s.")
        return describe.state_of(record, self._reports)

    def logs(self) -> str:
        """The output of all attempts so far."""
        return "".join(LogReader(self._folder.layout).read())

    def metrics(self) -> list[dict[str, Any]]:
        """One dict for each call of `preempt.log`, with its `step`. Evictions repeat none."""
        return self._reports.metrics()

    def pull(self, *names: str, trust: bool = False) -> dict[str, Any]:
        """Load the job's final variables, or those of its last safe checkpoint, and return them.

        Variables that share memory with the named ones come along, except for optimizers. With no
        names, all that the job changed are loaded. The job's files are written to the working
        directory. From a rented machine, anything but data, models and the job's own classes needs
        `trust`.
        """
        pulled = pull.pull(self._store, self._id, names, None, Path.cwd(), trust)
        for note in pulled.notes:
            status_text.tell(note)
        return pulled.variables

    def cancel(self) -> None:
        """End the job, after a last checkpoint. It can be resumed."""
        control.cancel(self._store, self._id)

    def resume(self, *, on: str | None = None, **options: Any) -> None:
        """Go on from the last safe checkpoint, as in `resume(on="slurm", mem="32G")`."""
        resume(self._store, self._id, on, parse_options(options), status_text.tell)

    def _record(self) -> JobRecord:
        return read_supervised(self._store, self._id)

    def status(self) -> JobStatus:
        """The job's state, progress, checkpoints and attempts, as `preempt show --json` prints them."""
        return describe.describe(self._record(), self._folder, self._reports)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Job) and other._folder.path == self._folder.path

    def __hash__(self) -> int:
        return hash(self._id)

    def __repr__(self) -> str:
        try:
            return f"<{status_text.headline(self.status())}>"
        except PreemptError as error:
            return f"<{error}>"


def store_of_job(job: Job) -> Store:
    """The store that holds this job."""
    return job._store


def job(ref: str) -> Job:
    """The newest job of this name, or else the job whose id begins with `ref`."""
    store = Store()
    record = find_job(store, str(ref))
    catch_up(store, [record])
    return Job(store, record)


def jobs() -> list[Job]:
    """All jobs, newest first."""
    store = Store()
    found = store.all(lambda text: print(text, file=sys.stderr))
    catch_up(store, found)
    return [Job(store, record) for record in found]
