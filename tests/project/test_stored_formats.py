"""What a release has stored opens in every later one. The archives are never made again."""

import random
import sys
import tarfile
from pathlib import Path

import pytest
from rigs import terminal

import jupyter_preempt as preempt
from jupyter_preempt.store.jobs import Store


@pytest.fixture(params=["format-1"], autouse=True)
def stored(request, folder):
    Store().prepare()
    with tarfile.open(Path(__file__).parents[1] / f"fixtures/{request.param}.tar.gz") as archive:
        archive.extractall(Store().home, filter="data")


def assert_whole(job):
    generator = random.Random(3)
    expected = [generator.random() for _ in range(40)]
    draws = job.pull("draws")["draws"]
    assert (draws, draws.total()) == (expected, sum(expected))
    assert Path("steps.txt").read_text().split() == [str(step) for step in range(40)]
    assert [row["count"] for row in job.metrics()] == list(range(1, 41))


def test_a_finished_job_is_pulled():
    assert terminal.show("finished")["state"] == "succeeded"
    assert_whole(preempt.job("finished"))


def test_a_stopped_job_is_resumed():
    job = preempt.job("unfinished")
    job.resume(max_time="1h", python=sys.executable)
    first, second = terminal.succeeds(job)._status()["attempts"]
    assert 0 < first["last_step"] == second["first_step"]
    assert_whole(job)
