"""A pod never gets the user's keys. The store is a real MinIO, which enforces session policies."""

import json
import os
import types

import pytest
import s3fs
from rigs import terminal
from rigs.jobs import configure, shut_the_laptop
from rigs.s3 import SECRET, USER
from rigs.waiting import until

from jupyter_preempt.backends.pods.pod_secrets import PodSecrets
from jupyter_preempt.sync import scoped_keys
from jupyter_preempt.sync.bucket_access import BucketAccess

pytestmark = pytest.mark.confined


@pytest.fixture
def keys_file(cloud, s3, tmp_path, monkeypatch):
    """The user's key is where `aws configure` puts it, under a profile's name."""
    configure('storage = "s3://jobs/mine"')
    path = tmp_path / "laptop/.aws/credentials"
    path.parent.mkdir()
    path.write_text(f"[lab]\naws_access_key_id = {USER}\naws_secret_access_key = {SECRET}\n")
    monkeypatch.delenv("AWS_ACCESS_KEY_ID")
    monkeypatch.delenv("AWS_SECRET_ACCESS_KEY")
    monkeypatch.setenv("AWS_PROFILE", "lab")
    return path


def secrets_file(pod, job):
    link = pod.volume / f"w/secrets/{job.id}.json"
    return f"/proc/{pod.processes()[-1].pid}/root{os.readlink(link)}"


def test_a_pods_key_reaches_its_jobs_folder_and_data_alone(cloud, s3, gated, keys_file):
    s3.pipe({"jobs/sets/pets/1": b"cat", "jobs/sets/private": b"mine"})
    job = gated.queue(every=20, data="s3://jobs/sets/pets")
    assert "lasts for 7d" in " ".join(job.status()["notes"])
    until(lambda: s3.find(f"jobs/mine/{job.id}/1/checkpoints"), what=job.status)
    with open(secrets_file(cloud.pod(1), job)) as file:
        given = json.load(file)["storage"]
    assert SECRET not in str(given)
    names = {"key": "ACCESS_KEY_ID", "secret": "SECRET_ACCESS_KEY", "token": "SESSION_TOKEN"}
    theirs = s3fs.S3FileSystem(**{key: given[f"AWS_{name}"] for key, name in names.items()})
    assert theirs.cat_file("jobs/sets/pets/1") == b"cat"
    for forbidden in (
        lambda: theirs.cat_file("jobs/sets/private"),
        lambda: theirs.pipe_file("jobs/sets/pets/1", b"dog"),
        lambda: theirs.pipe_file(f"jobs/mine/{job.id}x/file", b""),
        lambda: theirs.ls("jobs/mine"),
    ):
        with pytest.raises(PermissionError):
            forbidden()
    assert all(path.is_symlink() for path in (cloud.pod(1).volume / "w/secrets").iterdir())
    gated.assert_exact(job)
    assert not job.status()["warnings"]


@pytest.mark.soak
def test_an_expired_login_does_not_keep_a_lost_pod_or_lose_its_checkpoints(
    cloud, s3, gated, keys_file
):
    job = gated.queue(every=20)
    terminal.is_safe(job, 20)
    shut_the_laptop()
    before = set(s3.find(f"jobs/mine/{job.id}/1/checkpoints"))
    until(lambda: before.isdisjoint(s3.find(f"jobs/mine/{job.id}/1/checkpoints")))
    valid = keys_file.read_text()
    keys_file.write_text(valid.replace(SECRET, "expired"))
    cloud.pod(1).destroy()
    newest = max(s3.find(f"jobs/mine/{job.id}/1/checkpoints"))
    step = json.loads(s3.cat(newest))["checkpoint"]["step"]
    assert job.wait(120) == "failed" and "resume the job" in job.status()["message"]
    assert cloud.released == cloud.pods[1:]  # The first may only be off, and is kept.
    keys_file.write_text(valid)
    job.resume()
    terminal.reaches(job, attempt=2)
    assert gated.assert_exact(job)[1]["first_step"] == step
    assert set(cloud.released) == set(cloud.pods)


def test_a_key_that_is_set_aside_is_tried_at_the_submit(keys_file, monkeypatch):
    monkeypatch.setenv("PREEMPT_POD_AWS_ACCESS_KEY_ID", USER)
    monkeypatch.setenv("PREEMPT_POD_AWS_SECRET_ACCESS_KEY", "wrong")
    assert "A pod never gets your own" in terminal.preempt("submit", "--", "true", status=1)


def test_a_store_that_ignores_the_policy_is_refused(s3, monkeypatch):
    wide = scoped_keys.policy(["s3://jobs"], [], "aws", is_amazons=False)
    monkeypatch.setattr(scoped_keys, "policy", lambda *_: wide)
    with pytest.raises(PermissionError, match="not limited"):
        scoped_keys.issue("test", ["s3://jobs/mine/1"], [], None)


def test_a_key_is_sent_again_only_once_it_has_aged():
    keys, sent = iter([BucketAccess({"k": "old"}, 0, 1), BucketAccess({"k": "new"})]), []
    any_of = types.SimpleNamespace
    client = any_of(bucket_access=lambda *_: next(keys))
    job = any_of(id="1", spec=None, worker=any_of(storage=""))
    secrets = PodSecrets(any_of(job=job, client=client, secrets={}), None)
    transport = any_of(run=lambda _, data, silence: sent.extend(data) or any_of(status=0))
    for _ in range(3):
        secrets.renew(transport, any_of(secrets=str))
    assert [json.loads(data)["storage"]["k"] for data in sent] == ["old", "new"]
