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
from ...formats.errors import PreemptError
from ...formats.secrets import Secrets
from ...model import records
from ...model.recipe import Recipe
from ...model.records import JobRecord
from ...store.jobs import Store
from ...store.locks import locked
from ...store.reports import Reports
from ...supervisor.targets import client_of
from ...transport import NoAnswerError
from ..lifecycle import waiting

_SAY_AFTER = 5.0
_LARGEST_REPLY = 64 << 20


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


def _running_attempt(store: Store, job: JobRecord, reports: Reports, tell: Tell) -> int:
    """The number of the attempt whose own code is running, once there is one."""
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

    def is_ready(job: JobRecord) -> bool:
        last = reports.attempts()[-1:]
        is_running = job.state == records.RUNNING and last and last[0].resumed_at is not None
        return not job.active or bool(is_running and not last[0].exit)

    if not is_ready(job := waiting.wait_until(store, job.id, is_ready, _SAY_AFTER)):
        tell(f"Job {job.name} is {job.state}. Waiting until its code runs.")
        job = waiting.wait_until(store, job.id, is_ready, None)
    if not job.active:
        raise PreemptError(
            f"Job {job.name} has ended, so nothing can run in it. `pull` gives its variables."
        )
    return reports.attempts()[-1].number


def _send(
    store: Store, job: JobRecord, reports: Reports, request: bytes, tell: Tell
) -> tuple[int, Reply | None]:
    """Returns the attempt that was asked, and its reply unless it has ended first."""
    number = _running_attempt(store, job, reports, tell)
    said, began, ended_at = bytearray(), time.monotonic(), None
    client = client_of(store, store.private(job.id).environment)
    parts = backend_named(job.spec.backend).send_cell(job, client, number, request)
    with locked(store.folder(job.id).path / "exec.lock"), contextlib.closing(parts):
        try:
            for data in parts:
                if (said or data.strip()) and len(said) < _LARGEST_REPLY:
                    said += data
                elif time.monotonic() - began > _SAY_AFTER:
                    began = float("inf")
                    tell(
                        "Waiting for the end of a step, and for a checkpoint. Interrupt to withdraw."
                    )
                if not said and (
                    reports.attempts()[number - 1].exit or not store.read(job.id).active
                ):
                    ended_at = ended_at or time.monotonic()
                    if time.monotonic() - ended_at > 1:
                        break
        except NoAnswerError:
            return number, None
    try:
        return number, Reply.model_validate_json(said)
    except ValidationError:
        return number, None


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
    attempt, reply = _send(store, job, reports, _request(code, notebook), tell)
    if reply is None:
        raise PreemptError(
            f"Job {job.name} has ended or lost its worker before it answered. If the cell took effect, "
            f"`preempt show {job.id}` lists it. Otherwise, run it again."
        )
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
