"""Runs a program on a job's worker, for `preempt shell` and `preempt forward`."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Sequence

from ...backends import backend_named
from ...backends.base import ExecTarget, RemoteProcess
from ...runner.remote.programs import source_of
from ...store.jobs import Store
from ...supervisor.targets import client_of


def exec_target(
    store: Store, job_id: str, or_a_copy: bool
) -> contextlib.AbstractContextManager[ExecTarget]:
    """Connect to the job's worker. With `or_a_copy`, a place that has its files will do too."""
    job = store.read(job_id)
    client = client_of(store, store.private(job_id).environment)
    return backend_named(job.spec.backend).enter(job, client, or_a_copy)


@contextlib.contextmanager
def shell(
    store: Store, job_id: str, words: Sequence[str], term: str | None
) -> Iterator[tuple[str, RemoteProcess]]:
    """Start a command or a shell for a job. Yields the name of where it runs, and its process.

    `term` is the kind of terminal that it gets, if any.
    """
    with exec_target(store, job_id, or_a_copy=True) as target:
        yield target.name, start_in(target, store, job_id, words, term)


def start_in(
    target: ExecTarget, store: Store, job_id: str, words: Sequence[str], term: str | None
) -> RemoteProcess:
    """Start a command in the job's working directory at `target`."""
    inner = store.folder(job_id).bundle.manifest().workdir["cwd"]
    command = [
        target.python,
        "-I",
        "-c",
        source_of("runner.remote.enter_job"),
        target.folder,
        inner,
        term or "dumb",
        *words,
    ]
    return target.start(command, bool(term))
