"""Brings records up to date before they are shown: jobs go on while no supervisor runs."""

from __future__ import annotations

import contextlib
import time
from collections.abc import Sequence

from ...backends import backend_named
from ...model.records import JobRecord
from ...store.jobs import Store
from ...store.leases import Lease
from ...store.salvage import Salvaged
from ...supervisor.daemon import ensure_running
from ...supervisor.targets import client_of
from ...transport import NoAnswerError

_PATIENCE = 15.0


def read_supervised(store: Store, job_id: str, or_salvage: bool = False) -> JobRecord:
    """Read a job's record, and start the supervisor if the job is active and none runs."""
    record = store.read_or_salvage(job_id) if or_salvage else store.read(job_id)
    if record.active:
        ensure_running(store)
    return record


def catch_up(store: Store, jobs: Sequence[JobRecord]) -> None:
    """Wait for a new supervisor to look at these jobs if none was running, and log in where needed."""
    active = [job for job in jobs if job.active and not isinstance(job, Salvaged)]
    if active and not Lease(store).holder():
        _wait_for_a_pass(store)
        active = [store.read(job.id) for job in active]
    # The supervisor has nobody to ask for a one-time code. Whoever calls this may have.
    for job in {job.profile: job for job in active if job.needs_login}.values():
        with contextlib.suppress(NoAnswerError):
            backend_named(job.spec.backend).log_in(
                job.spec, client_of(store, store.private_or_none(job.id).environment)
            )
            _wait_for_a_pass(store)


def _wait_for_a_pass(store: Store) -> None:
    if store.trouble():  # No supervisor could record what it sees.
        return
    request = Lease(store).request
    deadline = time.monotonic() + _PATIENCE
    request.touch()
    store.wake()
    while request.exists() and store.active_ids() and time.monotonic() < deadline:
        ensure_running(store)
        time.sleep(0.02)
