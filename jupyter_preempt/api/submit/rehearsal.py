"""`--rehearse`: a short job with a kill in it, which decides whether the real one is queued."""

from __future__ import annotations

from ...environments.provision import Tell
from ...formats.attempt_report import read_attempts
from ...formats.errors import PreemptError
from ...formats.events import Rehearsed
from ...model import records
from ...model.units import format_size
from ...runner.job_process.rehearsal import differing, runs_in
from ..lifecycle import removal
from ..status import status_text
from .submission import Submission


def rehearse(submission: Submission, tell: Tell) -> None:
    """Run a few steps of the job with and without a kill, and raise unless the resume is exact."""
    job, _ = submission.rehearsal().queue(tell)
    tell(f"Rehearsing on {submission.record.profile}, as job {job.id}.")
    try:
        state = job.wait()
    except KeyboardInterrupt:
        job.cancel()
        raise PreemptError("The rehearsal is cancelled. Nothing was queued.") from None
    kept = f"Nothing was queued. See `preempt logs {job.id}`."
    if state != records.SUCCEEDED:
        why = status_text.plain_text(job.status()["message"])
        raise PreemptError(f"The rehearsal has {state}: {why}\n{kept}")
    layout = submission.store.folder(job.id).layout
    runs = runs_in(layout)
    attempts = read_attempts(layout)
    for warning in dict.fromkeys(text for attempt in attempts for text in attempt.warnings):
        tell(status_text.plain_text(warning))
    size = max(attempt.saved_bytes for attempt in attempts[:-1] or attempts)
    if len(runs) < 2 or not any(
        attempt.resumed_at or attempt.saved_step for attempt in attempts[:-1]
    ):
        raise PreemptError(
            f"The rehearsal took no checkpoint, so an eviction would lose all. {kept}"
        )
    tell(_costs(runs[0], size))
    differs = differing(*runs[:2])
    unsteady = differing(*runs[1:3]) if len(runs) > 2 else set()
    if unsteady:
        tell(
            f"Not deterministic: {_names(unsteady)}. Two resumes from one checkpoint differ there, "
            "so two uninterrupted runs would too. Look for a clock, an unseeded generator or "
            "a GPU kernel (see torch.use_deterministic_algorithms)."
        )
    if faulty := differs - unsteady:
        raise PreemptError(
            f"The resume is faulty: {_names(faulty)} came out the same in two resumes, but not as in "
            f"the run that was not killed. Some state is not saved, such as a library's own.\n{kept}"
        )
    exact = "exact in all else" if unsteady else "exact"
    tell(f"The resume was {exact}, at step {runs[0].step}.")
    removal.remove(submission.store, job.id, force=False)


def _names(found: set[str]) -> str:
    return status_text.plain_text(", ".join(f"`{name}`" for name in sorted(found)))


def _costs(run: Rehearsed, size: int) -> str:
    parts = [f"A step takes {run.seconds:.3g} s." if run.seconds else ""]
    parts += [f"Peak memory: {format_size(run.memory)}."]
    parts += [f"On the GPU: {format_size(run.gpu_memory)}." if run.gpu_memory else ""]
    return " ".join(filter(None, [*parts, f"A checkpoint: {format_size(size)}."]))
