"""Submits a sweep's members as one job array, so that the scheduler keeps to --max-parallel."""

from __future__ import annotations

import contextlib
import time
import uuid
from collections import defaultdict
from collections.abc import Iterable, Sequence

from ..backends import backend_named
from ..formats.sweep_ids import sweep_id_of
from ..model import rules
from ..model.records import JobRecord, changed
from ..store.jobs import Store
from ..store.reports import Reports
from ..store.sweep_barrier import is_held_back
from ..transport import NoAnswerError, RefusedError
from ..transport.base import NotNowError
from .steps import Steps, unanswered
from .targets import target_of


def sweeps_among(
    store: Store, jobs: Sequence[JobRecord], unreadable: Iterable[str]
) -> dict[str, list[JobRecord]]:
    """Group active jobs by sweep, leaving out any sweep whose members are still being queued."""
    sweeps = defaultdict(list)
    for job in jobs:
        if job.sweep and job.active:
            sweeps[job.sweep.id].append(job)
    whole = [key for key in sweeps if not is_held_back(store, key)]
    # The last members may have come since `jobs` was read. One that cannot be read holds up none.
    unread = set(store.active_ids() if whole else ()) - {job.id for job in jobs} - set(unreadable)
    late = {sweep_id_of(job_id) for job_id in unread}
    return {key: sweeps[key] for key in whole if key not in late}


def start_together(store: Store, members: Sequence[JobRecord]) -> bool:
    """Submit all of a sweep's active members as one array. False if they must start one by one."""
    if not _can_form_an_array(members):
        return False
    with contextlib.ExitStack() as stack:
        if [stack.enter_context(store.holding(job.id)) for job in members] != list(members):
            return True  # The next pass has them as they are now.
        steps = {job.id: Steps(store, Reports(store.folder(job.id))) for job in members}
        ready = [job for job in members if steps[job.id].decide(job, None) == rules.Start()]
        if len(ready) < 2:
            return False
        mark = uuid.uuid4().hex[:8]
        launched = [steps[job.id].with_new_launch(job, mark) for job in ready]
        try:
            jobs = _submit(store, launched)
        except (RefusedError, NotNowError) as error:  # Fewer jobs may be under a limit.
            jobs = [_alone(job, error) for job in ready]
        for job in jobs:
            store.write(job)
    return True


def _can_form_an_array(members: Sequence[JobRecord]) -> bool:
    first = members[0]
    alike = all(job.place == first.place and job.sweep and not job.sweep.alone for job in members)
    # An array's cap does not count another array, nor a member that runs by itself.
    idle = not any(job.launch for job in members)
    return backend_named(first.spec.backend).has_arrays and len(members) > 1 and alike and idle


def _submit(store: Store, jobs: Sequence[JobRecord]) -> list[JobRecord]:
    backend = backend_named(jobs[0].spec.backend)
    try:
        handles = backend.submit_together([target_of(store, job) for job in jobs])
    except NotNowError:
        raise
    except NoAnswerError as error:  # The next poll looks for their tags.
        return [unanswered(job.with_launch(made=time.time()), error) for job in jobs]
    return [job.with_launch(handle=handle) for job, handle in zip(jobs, handles, strict=True)]


def _alone(job: JobRecord, error: RefusedError | NotNowError) -> JobRecord:
    assert job.sweep
    note = (
        f"The sweep is not taken as one array. {error} So its members are queued one by one, and "
        "only while the supervisor runs."
    )
    return changed(job, sweep=changed(job.sweep, alone=True), notes=[*job.notes, note])
