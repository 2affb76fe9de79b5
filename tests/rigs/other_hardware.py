"""Kills a job, and resumes it with another number of GPUs."""

import re

import pytest
from rigs import gpus
from rigs.jobs import queue
from rigs.terminal import succeeds


def hardware(count, fate=""):
    variables = gpus.environment(count) if count else gpus.NONE
    variables = {**variables, "JUPYTER_PREEMPT_CHECK_GPU": "0", "FATE": fate}
    return {"env": [f"{name}={value}" for name, value in variables.items()], "gpus": count}


def moved(code, before, after, start=queue, fate="8"):
    job = start(f"{gpus.START}\n{code}", every=2, max_restarts=0, **hardware(before, fate))
    assert job.wait(300) in ("failed", "stopped"), job.logs()
    job.resume(**hardware(after, fate), max_restarts=3)
    return job


def goes_on(job):
    succeeds(job, 400)
    assert re.search(r"Resuming from step [1-9]", job.logs())
    (warning,) = job.status()["warnings"]
    assert "The job goes on, but its result will not have the bits" in warning
    return gpus.reported(job.logs())[1]


def steps_kept(job):
    return int(re.search(r"Resuming from step (\d+)", job.logs())[1])


def close(values):
    return [pytest.approx(v, rel=1e-3) if type(v) is float else v for v in values]
