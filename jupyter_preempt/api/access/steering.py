"""Runs a cell inside a running job, and waits until what it has changed is safe."""

from __future__ import annotations

import ast
import contextlib
import json
import time
from collections.abc import Callable

from pydantic import BaseModel, ValidationError

from ...backends import backend_named
from ...capture.credentials import Credentials
from ...capture.kernel import translate
from ...capture.kernel.recorder import Recorder
from ...capture.loans import loans_for
from ...environments.provision import Tell
from ...formats.attempt_report import AttemptReport
from ...formats.errors import PreemptError
from ...formats.secrets import Secrets
from ...model import records
from ...model.recipe import Recipe
from ...model.records import JobRecord
from ...store.jobs import Store
from ...store.locks import locked
from ...store.reports import Reports
from ...supervisor.targets import client_of
from ...transport import NoAnswerError, RefusedError
from ..lifecycle import waiting

_SAY_AFTER = 5.0
_TO_LEARN_OF_AN_END = 30.0
_LARGEST_REPLY = 64 << 20


class _EndedError(PreemptError):
    """The job has ended."""


class Reply(BaseModel):
    """What the job answers. It has run the cell and written a checkpoint, unless it has refused."""

    refusal: str | None = None
    text: str = ""
    outputs: list[dict[str, str]] = []
    error: str | None = None
    step: int = 0
    number: int = 0  # How many cells it had run before this one.


def _request(code: str, notebook: Recorder | None) -> bytes:
    python = translate.for_job(code, "<the cell>", first_line=1)
    found = Credentials(())
    found.scan_code(body := ast.parse(python).body)
    summary = Secrets(found.values).hide(code.strip())[:500]
    loans = loans_for(body, notebook) if notebook else {}
    return json.dumps({"code": python, "summary": summary, "loans": loans}).encode() + b"\n"


def _refuse_if_it_cannot_be_steered(store: Store, job: JobRecord) -> None:
    if not store.folder(job.id).bundle.manifest().tracked:
        raise PreemptError(
            f"Job {job.name} is a command whose loops are not tracked, so it has no steps to stop "
            f"between. `preempt shell {job.id}` runs a program beside it."
        )
    if not Recipe.read(store.folder(job.id).path):
        raise PreemptError(
            f"Job {job.name} has the runner of a release with no `exec`. Cancel it, and submit the "
            f"cell with --from {job.id}."
        )


def _running_attempt(
    store: Store, job: JobRecord, reports: Reports, after: int, tell: Tell
) -> AttemptReport:
    """The attempt whose own code is running, once there is one with a number above `after`."""

    def is_ready(job: JobRecord) -> bool:
        last = reports.attempts()[after:][-1:]
        is_running = job.state == records.RUNNING and last and last[0].resumed_at is not None
        return not job.active or bool(is_running and not last[0].exit)

    if not is_ready(job := waiting.wait_until(store, job.id, is_ready, _SAY_AFTER)):
        tell(f"Job {job.name} is {job.state}. Waiting until its code runs.")
        job = waiting.wait_until(store, job.id, is_ready, None)
    if not job.active:
        raise _EndedError(
            f"Job {job.name} has ended, so nothing can run in it. `pull` gives its variables."
        )
    return reports.attempts()[-1]


def _send(
    store: Store, job_id: str, reports: Reports, number: int, request: bytes, tell: Tell
) -> Reply | None:
    """Ask the attempt of this number. None if that has ended before it answered."""

    def has_ended(job: JobRecord) -> bool:
        attempts = reports.attempts()
        return bool(attempts[number - 1].exit or attempts[number:]) or job.state != records.RUNNING

    job, said, began, ended_at = store.read(job_id), bytearray(), time.monotonic(), None
    client = client_of(store, store.private(job_id).environment)
    parts = backend_named(job.spec.backend).send_cell(job, client, number, request)
    try:
        with contextlib.closing(parts):
            for data in parts:
                if (said or data.strip()) and len(said) < _LARGEST_REPLY:
                    said += data
                elif time.monotonic() - began > _SAY_AFTER:
                    began = float("inf")
                    tell(
                        "Waiting for the end of a step, and for a checkpoint. Interrupt to withdraw."
                    )
                if not said and (
                    reports.attempts()[number - 1].exit or not store.read(job_id).active
                ):
                    ended_at = ended_at or time.monotonic()
                    if time.monotonic() - ended_at > 1:
                        break
        return Reply.model_validate_json(said)
    except (NoAnswerError, RefusedError, ValidationError) as error:
        if has_ended(waiting.wait_until(store, job_id, has_ended, _TO_LEARN_OF_AN_END)):
            return None
        cause = "" if isinstance(error, ValidationError) else f" {error}"
        raise PreemptError(
            f"Job {job.name} has not answered.{cause} {_where_to_look(job)}"
        ) from None


def _where_to_look(job: JobRecord) -> str:
    return f"If the cell took effect, `preempt show {job.id}` lists it. Otherwise, run it again."


def _ask(
    store: Store, job: JobRecord, reports: Reports, request: bytes, tell: Tell
) -> tuple[int, Reply]:
    """The attempt that has answered, and its reply. One that ends first is followed by the next."""
    first = _running_attempt(store, job, reports, 0, tell)
    done = first.steered_before + len(first.steered)
    if reply := _send(store, job.id, reports, first.number, request, tell):
        return first.number, reply
    # No more than once, since it may be the cell that has ended the attempt.
    with contextlib.suppress(_EndedError):
        second = _running_attempt(store, job, reports, first.number, tell)
        if second.steered_before <= done:
            tell(f"Job {job.name} has lost its worker, and the cell goes to the next.")
            if reply := _send(store, job.id, reports, second.number, request, tell):
                return second.number, reply
    raise PreemptError(
        f"Job {job.name} has ended or lost its worker before it answered. {_where_to_look(job)}"
    )


def run_in(
    store: Store,
    job: JobRecord,
    code: str,
    notebook: Recorder | None,
    show: Callable[[Reply], object],
    tell: Tell,
) -> Reply:
    """Run code in the job, and call `show` with its output. Returns once its changes are safe.

    `notebook` is the kernel that the code comes from, if any.
    """
    reports = Reports(store.folder(job.id))
    _refuse_if_it_cannot_be_steered(store, job)
    with locked(store.folder(job.id).path / "exec.lock"):
        attempt, reply = _ask(store, job, reports, _request(code, notebook), tell)
    if reply.refusal:
        raise PreemptError(reply.refusal)
    show(reply)

    def is_undone() -> bool:
        later = (a for a in reports.attempts() if a.number > attempt and a.resumed_at is not None)
        return any(other.steered_before <= reply.number for other in later)

    def is_safe() -> bool:
        safe = reports.safe()
        return bool(reports.final() or (safe and safe.details.get("steered", 0) > reply.number))

    waiting.wait_until(store, job.id, lambda job: is_safe() or is_undone() or not job.active, None)
    if not is_safe() or is_undone():
        raise PreemptError(
            f"Job {job.name} has lost its worker before the change was safe, and goes on without it. "
            "Run the cell again."
        )
    return reply
