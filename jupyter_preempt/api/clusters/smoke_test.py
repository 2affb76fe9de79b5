"""Takes a tiny job along the whole path: queue, worker, log, checkpoint, eviction and results."""

from __future__ import annotations

import contextlib
import time
from collections.abc import Callable
from typing import Any

from ...environments.provision import Tell
from ...formats.checkpoints import FINAL
from ...formats.errors import PreemptError
from ...model import records
from ...model.spec import Spec
from ...model.status import JobStatus
from ...model.units import format_duration
from ...runner.remote.programs import source_of
from ...store.jobs import Store
from ...supervisor.targets import download_checkpoints
from ..job import Job
from ..lifecycle import control, removal
from ..status import why
from ..submit import prepare

_GREETING = "The trial job runs."  # What `smoke_test_cell` prints first.


def try_a_job(profile: str, spec: Spec, timeout: float, tell: Tell) -> str:
    """Run a tiny job on a profile, evict it and check its result.

    Raises with the stage that failed.
    """
    # Its own limit ends it even if this process is killed.
    options: dict[str, Any] = {
        "gpus": spec.gpus,
        "max_time": timeout,
        "watch": [],
        "webhook": None,
        "max_restarts": None,
    }
    began = time.monotonic()
    submit_options = prepare.SubmitOptions(options, name="doctor", profile=profile)
    code = source_of("api.clusters.smoke_test_cell")
    submission = prepare.prepare_text(submit_options, code, "<doctor>")
    job, _ = submission.queue(tell)
    tell(f"Trying {profile} with job {job.id}.")
    try:
        _follow(submission.store, job, began + timeout, timeout)
    finally:
        with contextlib.suppress(PreemptError):
            removal.remove(submission.store, job.id, force=True)
    took = format_duration(time.monotonic() - began)
    return f"A job ran, saved, was evicted, resumed and had its results downloaded, in {took}."


def _follow(store: Store, job: Job, deadline: float, timeout: float) -> None:
    def stage(what: str, reached: Callable[[JobStatus], object]) -> None:
        while not reached(status := job.status()):
            has_ended = status["state"] in records.ENDED
            if has_ended or time.monotonic() > deadline:
                late = "" if has_ended else f" within {format_duration(timeout)}"
                raise PreemptError(
                    f"A trial job did not {what}{late}.\n{why.as_text(status, fixes=False)}"
                )
            time.sleep(0.1)

    stage("start", lambda status: status["state"] == records.RUNNING)
    stage("send its output", lambda status: _GREETING in job.logs())
    stage("get a checkpoint safe", lambda status: status["checkpoint"]["safe"])
    control.evict(store, job.id, notice=0)
    stage("recover from an eviction", lambda status: status["state"] == records.SUCCEEDED)
    download_checkpoints(store, store.read(job.id), FINAL)
    checkpoints = store.folder(job.id).checkpoints
    files = checkpoints.verified(FINAL).files
    steps = [
        checkpoints.pieces.read(e["pieces"]) for n, e in files.items() if n.endswith("steps.txt")
    ]
    if steps in ([], [b"0"]):
        raise PreemptError(
            "A trial job did not go on from its checkpoint, or lost the file that it wrote."
        )
