"""Each task's own command on sshd pods, with MinIO. SkyPilot and its cloud are a stand-in."""

import base64
import json
import os
import re
import time

import pytest
import s3fs
from rigs import other_stores, terminal
from rigs.jobs import configure, newest_stored_step, queue, record_of, shut_the_laptop
from rigs.s3 import SECRET
from rigs.waiting import until

import jupyter_preempt as preempt
from jupyter_preempt.backends import backend_named
from jupyter_preempt.backends.base import Client
from jupyter_preempt.backends.skypilot.task import SECRETS
from jupyter_preempt.store.jobs import Store
from jupyter_preempt.supervisor.targets import target_of

pytestmark = pytest.mark.confined
soak = pytest.mark.soak


def given_to(managed):
    return json.loads(base64.b64decode(managed.task["secrets"][SECRETS]))


def stored(s3, job, pattern):
    return s3.glob(f"{Store().read(job.id).worker.storage}/{pattern}")


def test_with_the_laptop_off_a_job_outlives_its_machines_and_a_notice_loses_no_step(
    sky_cloud, s3, gated
):
    gated.end_in_attempt(3)
    job = gated.queue(every=50)
    shut_the_laptop()
    (managed,) = sky_cloud.jobs
    until(lambda: newest_stored_step(s3, job, 1) >= 50, what=lambda: managed.output)
    sky_cloud.take_machines_away()
    until(lambda: newest_stored_step(s3, job, 2), what=lambda: managed.output)
    sky_cloud.has_notice = True
    until(lambda: managed.state == "SUCCEEDED", 120, lambda: managed.output)
    assert not sky_cloud.machines() and Store().read(job.id).active

    _, second, third = gated.assert_exact(job)
    assert second["first_step"] >= 50 and third["first_step"] == second["last_step"]
    # The controller has started with the user's credentials, and the job without them.
    assert (sky_cloud.controller_starts, managed.roles["aws"]) == ([None], "")
    # With no role, the two machines that left by themselves could not have deleted themselves.
    assert sky_cloud.sudo_log.read_text().splitlines() == ["sudo -n shutdown -h +15"] * 2
    assert SECRET not in str([managed.task, given_to(managed)])
    machines = json.loads((Store().folder(job.id).path / "machines.json").read_text())["machines"]
    assert [machine["price"] for machine in machines] == [0.25, 1, 1, 1]
    assert job.status()["cost"]["spent"] > 0
    assert "taken away after a notice" in terminal.preempt("why", job.id)


def test_two_nodes_are_steered_and_go_on_when_one_is_lost(sky_cloud, s3, gated, tmp_path):
    assert "workdir = " in terminal.preempt("submit", "--nodes", "2", "--", "true", status=1)
    configure(f'workdir = "{tmp_path / "shared"}"')
    gated.code = f"rate = 1\n{gated.code}print('rank', os.environ['RANK'], 'has', rate)"
    job = gated.queue(nodes=2, ranks=1, every=50)
    terminal.reaches(job, 10)
    assert "42" in terminal.preempt("exec", job.id, "rate = 7; rate * 6")
    sky_cloud.machines()[1].stop()
    terminal.reaches(job, attempt=2)
    assert gated.assert_exact(job)[-1]["first_step"] >= 10
    assert "rank 1 has 7" in terminal.preempt("logs", job.id, "--rank", 1)
    machines = json.loads((Store().folder(job.id).path / "machines.json").read_text())["machines"]
    assert [machine["price"] for machine in machines] == [0.25, 2, 2]
    until(lambda: sky_cloud.jobs[0].state == "SUCCEEDED")
    assert not os.listdir(tmp_path / "shared")


def test_a_job_does_not_start_beside_a_key_that_the_submit_could_not_see(sky_cloud, tmp_path):
    sky_cloud.kept_by_the_controller = ["~/.lambda_cloud/lambda_keys"]
    code = f"open({str(tmp_path / 'ran')!r}, 'w').close()"
    job = queue(code)
    assert job.wait(60) != "succeeded" and not (tmp_path / "ran").exists()
    assert "given this machine ~/.lambda_cloud/lambda_keys" in job.status()["message"]
    configure('machine-credentials = ["lambda"]')
    terminal.preempt("resume", job.id)
    terminal.succeeds(job)
    assert (tmp_path / "ran").exists()


def test_a_role_that_the_profile_no_longer_allows_is_not_given_on_a_resume(sky_cloud, folder):
    sky_cloud.has_room.clear()
    before = (folder / "jupyter_preempt.toml").read_text()
    configure('machine-credentials = ["aws"]')
    job = queue("x = 1")
    terminal.preempt("cancel", job.id)
    (folder / "jupyter_preempt.toml").write_text(before)
    terminal.preempt("resume", job.id)
    assert [managed.roles["aws"] for managed in sky_cloud.jobs] == [None, ""]


@soak
def test_the_first_run_needs_only_a_bucket(sky_cloud, folder):
    (folder / "jupyter_preempt.toml").unlink()
    sky_cloud.clouds = ["aws", "gcp"]
    words = ["init", "--cloud", "--storage", "s3://jobs/first"]
    said = terminal.preempt(*words, "--machine-credentials", "aws,gcp")
    assert "has the profile spot, for aws, gcp" in said
    said = terminal.preempt("doctor", "spot")
    assert "spot: works" in said and "--spend" in said
    assert "On gcp this rents a spot machine, g6.xlarge, at $1 to $2 an hour" in said
    rows = [line.split() for line in terminal.preempt("nodes", "spot").splitlines()]
    assert ["L4", "aws", "1,", "4", "$0.30", "$0.80"] in rows
    assert ["A100", "gcp", "8", "-", "$32.00"] in rows
    assert "--trust" in terminal.preempt("submit", "--on", "spot,local", "--", "true", status=1)
    assert not (sky_cloud.jobs or sky_cloud.controller_starts)


@soak
def test_a_machine_keeps_max_cost_with_the_laptop_off(sky_cloud, s3, gated):
    sky_cloud.price, sky_cloud.controller_price = 3600, 0  # A dollar a second.
    job = gated.queue(every=50, max_cost=60)
    shut_the_laptop()
    (managed,) = sky_cloud.jobs
    until(lambda: stored(s3, job, "1/checkpoints/*"), what=lambda: managed.output)
    sky_cloud.take_machines_away()
    until(lambda: managed.state == "FAILED", 120, lambda: managed.output)
    assert job.wait(60) == "stopped" and "--max-cost 60" in job.status()["message"]
    assert 50 < job.status()["cost"]["spent"] < 70 and not sky_cloud.machines()
    sky_cloud.price = 1
    job.resume(max_cost=100)
    *_, stopped, last = gated.assert_exact(job)
    assert last["first_step"] == stopped["last_step"]


@soak
def test_before_its_key_expires_a_job_saves_and_it_goes_on_with_a_new_one(
    sky_cloud, gated, monkeypatch
):
    launch = sky_cloud._launch

    def with_a_short_key(task, roles):
        if "run" in task and not sky_cloud.jobs:
            soon = f'"leave_at": {time.time() + 30}'
            task["run"] = re.sub(r'"leave_at": [\d.]+', soon, task["run"])
        return launch(task, roles)

    monkeypatch.setattr(sky_cloud, "_launch", with_a_short_key)
    gated.end_in_attempt(2)
    first, second = gated.assert_exact(gated.queue(every="1h"))
    assert second["first_step"] == first["last_step"] > 0
    old, new = (given_to(managed)["storage"] for managed in sky_cloud.jobs)
    assert old["AWS_ACCESS_KEY_ID"] != new["AWS_ACCESS_KEY_ID"]


@soak
def test_a_machine_that_cannot_reach_its_bucket_is_given_back(sky_cloud, gated, monkeypatch):
    configure('max-unused = "10s"')
    launch = sky_cloud._launch

    def cut_off(task, roles):
        if "run" in task:
            given = json.loads(base64.b64decode(task["secrets"][SECRETS]))
            given["storage"]["AWS_ENDPOINT_URL"] = "http://127.0.0.1:9"
            task["secrets"][SECRETS] = base64.b64encode(json.dumps(given).encode()).decode()
        return launch(task, roles)

    monkeypatch.setattr(sky_cloud, "_launch", cut_off)
    job = gated.queue()
    assert job.wait(120) == "stopped" and "`max-unused`" in job.status()["message"]
    assert len(sky_cloud.jobs) == 1 and not sky_cloud.machines()


@soak
def test_a_sweeps_bundle_is_stored_once_and_goes_with_its_last_member(
    sky_cloud, s3, folder, tmp_path
):
    (folder / "input.txt").write_text("7")
    code = "lr = 0\nvalue = lr * int(open('input.txt').read())"
    (folder / "sweep.ipynb").write_text(
        json.dumps(
            {
                "nbformat": 4,
                "nbformat_minor": 4,
                "metadata": {},
                "cells": [{"cell_type": "code", "source": line} for line in code.splitlines()],
            }
        )
    )
    terminal.preempt("submit", "--sweep", "lr=1,2", "--data", "input.txt", "--wait", "sweep.ipynb")
    jobs = [preempt.job(record.id) for record in sorted(Store().all(), key=lambda r: r.id)]
    assert [job.pull("value")["value"] for job in jobs] == [7, 14]
    (bundle,) = s3.glob(f"jobs/{tmp_path.name}/**/*.tar")
    key = given_to(sky_cloud.jobs[0])["storage"]
    names = {"key": "ACCESS_KEY_ID", "secret": "SECRET_ACCESS_KEY", "token": "SESSION_TOKEN"}
    theirs = s3fs.S3FileSystem(**{word: key[f"AWS_{name}"] for word, name in names.items()})
    with pytest.raises(PermissionError):
        theirs.pipe_file(bundle, b"")
    terminal.preempt("rm", jobs[0].id)
    assert s3.exists(bundle)
    terminal.preempt("rm", jobs[1].id)
    assert not s3.find(f"jobs/{tmp_path.name}")


@soak
def test_a_job_with_no_machine_says_why_and_may_move_without_trust(sky_cloud):
    sky_cloud.has_room.clear()
    job = queue("x = 6 * 7")
    terminal.explains(job, "SkyPilot is looking for a machine", "sky jobs logs --controller 1")
    assert "no shell" in terminal.preempt("shell", job.id, status=1)
    terminal.preempt("resume", job.id, "--on", "local")
    assert terminal.succeeds(job).pull("x") == {"x": 42}
    assert [managed.state for managed in sky_cloud.jobs] == ["CANCELLED"]


@soak
def test_a_job_moves_to_the_cloud_and_comes_back_only_with_trust(sky_cloud, gated):
    job = gated.queue(on="local", every=20)
    terminal.reaches(job, 30)
    terminal.preempt("resume", job.id, "--on", "spot")
    terminal.reaches(job, 30, attempt=2)
    assert "--trust" in terminal.preempt("resume", job.id, "--on", "local", status=1)
    terminal.preempt("resume", job.id, "--on", "local", "--trust")
    first, second, third = gated.assert_exact(job)
    assert (second["first_step"], third["first_step"]) == (first["last_step"], second["last_step"])


@soak
def test_a_job_that_finds_no_room_on_slurm_falls_back_to_the_cloud(sky_cloud, cluster):
    cluster.take_all_nodes(300)
    until(lambda: cluster.in_state("RUNNING"))
    job = queue("x = 6 * 7", on="slurm,spot", fallback_after="2s")
    assert terminal.succeeds(job).pull("x") == {"x": 42}
    assert (job.status()["profile"], len(sky_cloud.jobs)) == ("spot", 1)


@soak
def test_a_server_that_is_down_ends_no_job_and_a_secret_is_in_no_log(sky_cloud, gated, monkeypatch):
    monkeypatch.setenv("MY_TOKEN", "opaque-0123456789")
    gated.code = f"import os\nprint(os.environ['MY_TOKEN'])\n{gated.code}"
    job = gated.queue(secret=["MY_TOKEN"])
    terminal.reaches(job)
    until(lambda: "<secret:MY_TOKEN>" in job.logs(), what=job.logs)
    sky_cloud.is_down = True
    sky_cloud.take_machines_away()
    terminal.reaches(job, attempt=2)
    sky_cloud.is_down = False
    gated.assert_exact(job)
    (managed,) = sky_cloud.jobs
    assert "opaque" not in job.logs() + managed.output + managed.task["run"]


@soak
def test_a_cancel_through_skypilot_is_not_an_eviction(sky_cloud, gated):
    job = gated.queue()
    terminal.reaches(job)
    sky_cloud._cancel(sky_cloud.jobs[0].task["name"])
    assert job.wait(150) == "cancelled" and len(sky_cloud.jobs) == 1


@soak
def test_with_no_supervisor_a_halt_saves_and_ends_the_bill(sky_cloud, s3, gated):
    job = gated.queue(every="1h")
    terminal.reaches(job, 10)
    target = target_of(Store(), record_of(job))
    shut_the_laptop()
    before = stored(s3, job, "1/checkpoints/*")
    backend_named("skypilot").halt(target, discarding=False)
    until(lambda: not sky_cloud.machines())
    assert stored(s3, job, "1/checkpoints/*") != before


@soak
@pytest.mark.parametrize(("store", "url"), [("azure", "az://jobs/a"), ("google", "gs://jobs/a")])
def test_a_job_goes_on_from_the_other_clouds_buckets(
    sky_cloud, gated, folder, tmp_path, monkeypatch, store, url
):
    config = folder / "jupyter_preempt.toml"
    config.write_text(config.read_text().replace(f"s3://jobs/{tmp_path.name}", url))
    (tmp_path / store).mkdir()
    with getattr(other_stores, store)(tmp_path / store) as variables:
        for name, value in variables.items():
            monkeypatch.setenv(name, value)
        job = gated.queue(every=50)
        terminal.is_safe(job, 50)
        sky_cloud.take_machines_away()
        terminal.reaches(job, attempt=2)
        assert gated.assert_exact(job)[1]["first_step"] >= 50
        assert "AccountKey" not in str(given_to(sky_cloud.jobs[0]))
        own = Store().read(job.id).worker.storage
        here = Client(Store().root, dict(os.environ)).storage()
        assert here.ask("describe", own)
        terminal.preempt("rm", job.id)
        with pytest.raises(preempt.PreemptError, match="nothing at that address"):
            here.ask("describe", own)
