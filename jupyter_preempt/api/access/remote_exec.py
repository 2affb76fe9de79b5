"""Runs a program beside a job."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Sequence

from ...backends import backend_named
from ...backends.base import ExecTarget, RemoteProcess
from ...runner.remote.programs import source_of
from ...store.jobs import Store
from ...supervisor.targets import client_of


def entrance(
    store: Store, job_id: str, or_a_copy: bool
) -> contextlib.AbstractContextManager[ExecTarget]:
    job, client = store.read(job_id), client_of(store, store.private(job_id).environment)
    return backend_named(job.spec.backend).enter(job, client, or_a_copy)


@contextlib.contextmanager
def shell(
    store: Store, job_id: str, words: Sequence[str], term: str | None
) -> Iterator[tuple[str, RemoteProcess]]:
    """Where it runs, and the program. `term` is the kind of terminal that it gets, if any."""
    with entrance(store, job_id, or_a_copy=True) as there:
        yield there.name, start_in(there, store, job_id, words, term)


def start_in(
    there: ExecTarget, store: Store, job_id: str, words: Sequence[str], term: str | None
) -> RemoteProcess:
    inner = store.folder(job_id).bundle.manifest().workdir["cwd"]
    command = [
        there.python,
        "-I",
        "-c",
        source_of("runner.remote.enter_job"),
        there.folder,
        inner,
        term or "dumb",
        *words,
    ]
    return there.start(command, bool(term))
