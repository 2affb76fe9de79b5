"""`demo`: trains a small model twice, once plainly and once with evictions, and compares."""

from __future__ import annotations

import contextlib
import io
import os
import re
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import click

from ..api.job import Job
from ..api.lifecycle import control, waiting
from ..api.status import status_text
from ..api.submit import prepare as submitting
from ..api.sweep import store_of
from ..formats.errors import PreemptError
from ..model import records
from ..runner.remote.programs import source_of
from .output import say


@contextlib.contextmanager
def _in_a_new_folder() -> Iterator[None]:
    before = os.getcwd()
    with tempfile.TemporaryDirectory() as folder:
        os.chdir(folder)
        try:
            yield
        finally:
            os.chdir(before)


def _evict_at(job: Job, share: float, notice: float) -> None:
    def far_enough(record: records.JobRecord) -> bool:
        status = job.status()
        progress = status["progress"]
        working = status["state"] == records.RUNNING
        return not record.active or (
            working and progress["step"] >= share * (progress["total"] or 1e9)
        )

    waiting.wait_until(store_of(job), job.id, far_enough, timeout=None)
    number = control.evict(store_of(job), job.id, notice)
    step = job.status()["attempts"][number - 1]["last_step"]
    say(
        f"   Evicted at step {step}, "
        + ("with notice (SIGTERM)." if notice else "with no notice (SIGKILL).")
    )


@click.command()
def demo() -> None:
    """Train a small model, evict it twice, and check that the result is the same."""
    code = source_of("commands.demo_cell")
    say("1. Training a small neural network on two spirals, with no interruption.")
    plain: dict[str, Any] = {"__name__": "__main__"}
    with contextlib.redirect_stdout(io.StringIO()):
        exec(code, plain)
    say(f"   Loss {plain['losses'][-1]!r}, accuracy {plain['accuracy']:.1%}.")

    say("2. Running the same code as a job on the local backend.")
    with _in_a_new_folder():
        options = submitting.SubmitOptions(name="demo", profile="local")
        job, _ = submitting.prepare_text(options, code, "<demo>").queue()
        _evict_at(job, 0.25, notice=0)
        _evict_at(job, 0.55, notice=10)
        if job.wait() != records.SUCCEEDED:
            raise PreemptError(status_text.as_text(job.status()))
        result = job.pull("weights", "losses", "accuracy")
    starts = re.findall(r"Resuming from step (\d+)", job.logs())
    say(f"   It resumed by itself, from step {' and from step '.join(starts)}.")
    say(f"   Loss {result['losses'][-1]!r}, accuracy {result['accuracy']:.1%}.")
    if (result["weights"], result["losses"]) != (plain["weights"], plain["losses"]):
        raise PreemptError(
            f"The results differ. Please report this, with {Path(job.status()['dir'])}."
        )
    say(f"3. The same result, bit for bit: every weight, and all {len(plain['losses'])} losses.")
    say("   `preempt show demo` and `preempt logs demo` have the details.")
