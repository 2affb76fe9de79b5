"""Runs a program beside a job."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Sequence

from ...backends import backend_named
from ...backends.base import ExecTarget, RemoteProcess
from ...store.jobs import Store
from ...supervisor.targets import client_of

# In the job's working directory, with its interpreter first on the PATH.
_ENTER = """import json, os, shutil, sys
folder, inner, term, *words = sys.argv[1:]
places = [f"{folder}/work/{inner}", folder, os.path.dirname(folder), os.environ.get("HOME", "/")]
os.chdir(next(filter(os.path.isdir, places), "/"))
first = os.path.exists(f"{folder}/run.json") and json.load(open(f"{folder}/run.json")).get("bin")
os.environ["PATH"] = f"{first or os.path.dirname(sys.executable)}:{os.environ.get('PATH', os.defpath)}"
os.environ["TERM"] = term
words = words or [shutil.which("bash") or shutil.which("sh") or sys.executable]
try: os.execvp(words[0], words)
except OSError as error: print(f"{words[0]}: {error.strerror}", file=sys.stderr); sys.exit(127)
"""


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
    command = [there.python, "-I", "-c", _ENTER, there.folder, inner, term or "dumb", *words]
    return there.start(command, bool(term))
