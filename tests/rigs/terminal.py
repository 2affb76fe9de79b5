"""The `preempt` command, as a user would run it."""

import json
import subprocess
import sys

from rigs.waiting import until

from jupyter_preempt.api.status import why

PATIENCE = 1  # A factor on the waits for a job, for a backend whose machines are slow to come.


def preempt(*words, status=0, **options):
    command = [sys.executable, "-m", "jupyter_preempt", *map(str, words)]
    done = subprocess.run(command, capture_output=True, text=True, timeout=200, **options)
    assert "Traceback" not in done.stderr, done.stderr
    assert done.returncode == status, done.stdout + done.stderr
    return done.stdout + done.stderr if status else done.stdout


def show(reference):
    return json.loads(preempt("show", reference, "--json"))


def reaches(job, step=1, attempt=1, timeout=90):
    """Wait until that attempt, or a later one, is running and has got this far."""

    def there():
        now = job.status()
        assert now["state"] not in ("failed", "succeeded", "stopped"), f"{now}\n{job.logs()}"
        last = now["attempts"][attempt - 1 :][-1:]
        return now["state"] == "running" and last and (last[0]["last_step"] or 0) >= step

    until(there, timeout * PATIENCE, lambda: f"{job.status()}\n{job.logs()}")


def succeeds(job, timeout=200):
    assert job.wait(timeout * PATIENCE) == "succeeded", f"{job.status()}\n{job.logs()}"
    return job


def is_safe(job, step, timeout=120):
    """Wait until a checkpoint of this step, or a later one, is safe."""
    until(
        lambda: (job.status()["checkpoint"]["safe"] or {"step": -1})["step"] >= step,
        timeout,
        job.status,
    )


def explains(job, *parts, timeout=90):
    """Wait until `why` gives the first of these. It must then give all."""
    until(lambda: parts[0] in why.as_text(job.status()), timeout, job.status)
    said = why.as_text(job.status())
    assert [part for part in parts if part not in said] == [], said
