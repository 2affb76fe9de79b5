"""A bucket as the safe place, on a real S3 server."""

import contextlib
import json
import os
import shutil

import pytest
from rigs import terminal, trainers
from rigs.jobs import command, configure, folder_of, shut_the_laptop
from rigs.proxy import Proxy
from rigs.waiting import until

pytestmark = pytest.mark.confined


@pytest.fixture(autouse=True)
def storage(cloud, s3):
    configure('storage = "s3://jobs/mine"')


def stored_step(s3, job, machine=1):
    steps = [0]
    for key in s3.find(f"jobs/mine/{job.id}/{machine}/checkpoints"):
        with contextlib.suppress(FileNotFoundError, ValueError):  # Being pruned.
            steps.append(json.loads(s3.cat(key))["checkpoint"]["step"])
    return max(steps)


def test_checkpoints_made_with_the_laptop_shut_outlive_the_pod(cloud, s3, tmp_path):
    hold, options = trainers.set_up(tmp_path, hold_at=1)
    job = command(*trainers.COMMAND, **options)
    assert "safe in s3://jobs/mine" in job.status()["notes"][0]
    until(lambda: "holding at 1" in job.logs(), what=job.status)
    shut_the_laptop()
    hold.write_text("832")
    until(lambda: stored_step(s3, job) == 750)
    cloud.pod(1).destroy()
    hold.unlink()
    assert not folder_of(job).checkpoints.names()
    terminal.succeeds(job)
    assert "starting at 750" in job.logs() and job.logs().endswith(trainers.uninterrupted())
    assert stored_step(s3, job, 1) == 0
    terminal.preempt("rm", job.id)
    assert s3.du(f"jobs/mine/{job.id}") == 0


@pytest.mark.soak
def test_a_job_that_ended_and_lost_its_pod_overnight_has_succeeded(cloud, s3, gated):
    gated.code += "print('done')"
    job = gated.queue(every=20)
    until(lambda: job.status()["checkpoint"]["safe"], what=job.status)
    assert not folder_of(job).checkpoints.pieces.folder.exists()
    shut_the_laptop()
    gated.gate.touch()
    until((cloud.pod(1).job_folder(job) / "pod/delivered").exists)
    cloud.pod(1).destroy()
    cloud.sold_out = True
    assert [attempt["reason"] for attempt in gated.assert_exact(job)] == ["succeeded"]
    assert job.logs() == "done\n" and len(cloud.pods) == 1


@pytest.mark.soak
def test_a_pod_that_was_given_up_cannot_touch_its_successors_checkpoints(cloud, s3, gated):
    cloud.give_back = lambda pod: None
    job = gated.queue(every=50, keep=1)
    until(lambda: job.status()["checkpoint"]["safe"], what=job.status)
    cloud.pod(1).proxy.close()
    terminal.reaches(job, attempt=2, timeout=120)
    until(lambda: stored_step(s3, job, 2))
    *_, last = gated.assert_exact(job)
    until((cloud.pod(1).job_folder(job) / "pod/delivered").exists)
    shutil.rmtree(folder_of(job).checkpoints.pieces.folder)
    assert len(job.pull("draws")["draws"]) == last["last_step"] != stored_step(s3, job, 1)


@pytest.mark.soak
def test_where_the_pod_cannot_reach_the_bucket_checkpoints_come_home(cloud, gated, monkeypatch):
    with contextlib.closing(Proxy(int(os.environ["AWS_ENDPOINT_URL"].rpartition(":")[2]))) as proxy:
        monkeypatch.setenv("AWS_ENDPOINT_URL", f"http://127.0.0.1:{proxy.port}")
        job = gated.queue(every=20)
        until(lambda: job.status()["checkpoint"]["safe"], what=job.status)
    until(
        lambda: job.status()["warnings"],
        70,
        lambda: (
            job.status(),
            [p.read_text()[-600:] for p in folder_of(job).path.glob("launches/*l*")],
        ),
    )
    assert "keep it awake" in job.status()["warnings"][0]
    gated.assert_exact(job)


@pytest.mark.soak
def test_data_from_a_bucket_is_compared_on_each_new_pod(cloud, s3, gated):
    s3.pipe({"jobs/sets/pets/cats/1": b"cat", "jobs/sets/pets/2": b"dog"})
    gated.code = f"print(open('pets/cats/1').read())\n{gated.code}"
    job = gated.queue(data="s3://jobs/sets/pets")
    terminal.reaches(job)
    assert job.logs() == "cat\n" and not job.status()["warnings"]
    s3.pipe("jobs/sets/pets/2", b"cow")
    cloud.pod(1).destroy()
    terminal.reaches(job, attempt=2)
    assert "has changed since the job began" in job.status()["warnings"][0]


def test_a_bucket_that_cannot_be_written_is_refused_at_the_submit(cloud, monkeypatch):
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", "wrong")
    assert "Cannot use s3://jobs/mine" in terminal.preempt("submit", "--", "true", status=1)
    assert not cloud.pods
