"""A claim, a bucket or neither: what goes there, and what is left afterwards."""

import json
import os
from pathlib import Path

import pytest
from rigs import terminal
from rigs.jobs import command, configure, queue, shut_the_laptop
from rigs.waiting import until

import jupyter_preempt as preempt
from jupyter_preempt.store.jobs import Store

pytestmark = pytest.mark.confined
SECRET = "hunter2-$(HOME)-0123456789"


def instead_of_the_claim(*lines):
    profile = Path("jupyter_preempt.toml")
    profile.write_text(profile.read_text().replace('volume = "jobs"\n', ""))
    configure(*lines)


def everything(kube):
    kinds = ("jobs", "pods", "secrets", "configmaps")
    names = {item["metadata"]["name"] for kind in kinds for item in kube.all(kind)}
    return names - {"kube-root-ca.crt"}


@pytest.mark.kubelet
def test_a_bundle_larger_than_a_config_map_with_data_and_a_secret(kube, folder, monkeypatch):
    monkeypatch.setenv("TOKEN", SECRET)
    weights = os.urandom(5_000_000)
    (folder / "weights.bin").write_bytes(weights)
    (folder.parent / "rows").mkdir()
    (folder.parent / "rows/a.txt").write_text("seven")
    job = queue(
        "import os\nback = open('weights.bin', 'rb').read()\nrows = os.listdir('data')\n"
        "print('token', os.environ['TOKEN'], len(os.environ['TOKEN']))\n"
        "who = os.getuid(), os.access('/dev/shm', os.W_OK), os.path.exists('/var/run/secrets')",
        secret=["TOKEN"],
        data=[f"{folder.parent}/rows:data"],
    )
    shut_the_laptop()
    shown = json.dumps([kube.all(kind) for kind in ("jobs", "pods", "configmaps")])
    assert "hunter2" not in shown and len(kube.all("secrets")) == 1
    pulled = terminal.succeeds(job).pull("back", "rows", "who")
    assert pulled == {"back": weights, "rows": ["a.txt"], "who": (1000, True, False)}
    assert f"token <secret:TOKEN> {len(SECRET)}" in job.logs()
    assert not job.status()["warnings"]
    until(lambda: not kube.all("secrets"))


def test_rm_leaves_nothing_and_touches_nothing_else(kube, gated):
    configure('image = "python-3.9-and-no-shell"')
    (kube.volume / "theirs.txt").write_text("mine")
    job, other = gated.queue(), terminal.succeeds(queue("x = 1", name="other"))
    terminal.reaches(job)
    (ours,) = kube.all("jobs", labelSelector=f"jupyter-preempt/job={job.id}")
    pod = {"containers": [{"name": "a", "image": "a"}], "restartPolicy": "Never"}
    spec = {"suspend": True, "template": {"spec": pod}}
    kube.call(
        "POST",
        "jobs",
        body={"metadata": {"name": "copy", "labels": ours["metadata"]["labels"]}, "spec": spec},
    )
    terminal.preempt("rm", "--force", job.id)
    assert not kube.job_folder(job).exists() and kube.job_folder(other).exists()
    terminal.preempt("rm", other.id)
    assert os.listdir(kube.volume) == ["theirs.txt"]
    until(lambda: everything(kube) == {"copy"}, what=lambda: everything(kube))


@pytest.mark.soak
def test_a_bucket_carries_a_job_through_a_kill_with_nobody_at_home(kube, gated, s3, folder):
    instead_of_the_claim(f'storage = "s3://jobs/{kube.namespace}"')
    (folder.parent / "rows.txt").write_text("seven")
    gated.end_in_attempt(2)
    gated.code += "\nprint(open('rows').read())"
    job = gated.queue(every=20, data=[f"{folder.parent}/rows.txt:rows"])
    terminal.is_safe(job, 40)
    shut_the_laptop()
    (pod,) = kube.pods(job)
    kube.call("DELETE", "pods", pod["metadata"]["name"], {"gracePeriodSeconds": 0})
    until(lambda: kube.pods(job, "Succeeded"), 200, kube.story)
    kube.call("DELETE", "pods")
    assert gated.assert_exact(job)[1]["first_step"] >= 40
    assert "seven" in job.logs() and not job.status()["warnings"]
    assert s3.find(f"jobs/{kube.namespace}/", prefix=job.id)
    terminal.preempt("rm", job.id)
    assert not s3.find(f"jobs/{kube.namespace}/", prefix=job.id)


@pytest.mark.soak
def test_a_job_moves_from_here_to_a_bucket_to_a_claim(kube, gated, s3):
    configure(
        "[profiles.bucket]", 'backend = "kubernetes"', f'storage = "s3://jobs/{kube.namespace}"'
    )
    gated.end_in_attempt(4)
    job = gated.queue(on="local")
    terminal.reaches(job, 10)
    job.cancel()
    job.resume(on="bucket")
    terminal.reaches(job, 20, attempt=2)
    terminal.preempt("evict", job.id, "--notice", "20")
    terminal.reaches(job, 30, attempt=3)
    job.cancel()
    job.resume(on="k8s")
    attempts = gated.assert_exact(job)
    assert [a["first_step"] for a in attempts[1:]] == [a["last_step"] for a in attempts[:-1]]
    terminal.preempt("rm", job.id)
    assert not s3.find(f"jobs/{kube.namespace}/", prefix=job.id) and not os.listdir(kube.volume)


@pytest.mark.kubelet
@pytest.mark.soak
def test_with_neither_it_is_told_the_risk_and_its_checkpoints_come_home(kube, gated):
    instead_of_the_claim()
    gated.end_in_attempt(3)
    job = gated.queue(every=20)
    assert "neither `volume` nor `storage`" in " ".join(job.status()["notes"])
    terminal.is_safe(job, 20)
    terminal.preempt("evict", job.id)
    terminal.reaches(job, 30, attempt=2)
    terminal.preempt("evict", job.id, "--notice", "20")
    _, second, third = gated.assert_exact(job)
    assert second["first_step"] >= 20 and third["first_step"] == second["last_step"]


@pytest.mark.soak
def test_with_neither_a_pod_keeps_its_results_until_they_are_fetched(kube):
    instead_of_the_claim('linger = "2s"')
    job = queue("import time\nfor i in range(3):\n    time.sleep(1)\nx = 7")
    terminal.reaches(job)
    shut_the_laptop()
    (pod,) = kube.pods(job)
    journal = f"/volume/jupyter-preempt/jobs/{job.id}/launches/{pod['metadata']['name']}.jsonl"
    until(lambda: '"end"' in kube.run_in(pod, "cat", journal))
    kube.run_in(pod, "sleep", "8")
    assert terminal.succeeds(job).pull("x") == {"x": 7}


@pytest.mark.soak
def test_with_neither_a_new_pod_does_not_start_afresh_or_wait_for_ever(kube, gated):
    instead_of_the_claim('linger = "2s"')
    gated.end_in_attempt(2)
    job = gated.queue(every=20)
    terminal.is_safe(job, 20)
    shut_the_laptop()
    kube.call("DELETE", "pods", body={"gracePeriodSeconds": 0})
    until(lambda: "exit code 69" in str(kube.all("jobs")), 100, kube.story)
    assert gated.assert_exact(job)[1]["first_step"] >= 20


@pytest.mark.soak
@pytest.mark.kubelet
def test_packages_are_installed_in_the_pod_and_a_failure_is_told(kube, folder):
    (folder / "needs.txt").write_text("--no-index\nno-such-package==1.0\n")
    job = command("python3", "-V", requirements="needs.txt")
    assert job.wait(600) == "failed"
    assert "Cannot prepare the job's environment" in job.status()["message"]
    assert "no-such-package" in job.status()["message"]
    (folder / "needs.txt").write_text("--no-index\npip\n")
    job.resume(requirements="needs.txt")
    assert "Python 3" in terminal.succeeds(job, 600).logs()
    assert Store().read(job.id).worker.packages


@pytest.mark.soak
def test_a_sweeps_bundle_goes_to_the_bucket_once(kube, s3, folder):
    instead_of_the_claim(f'storage = "s3://jobs/{kube.namespace}"')
    (folder / "say.sh").write_text("echo said $n")
    terminal.preempt("submit", "--sweep", "n=1,2", "--wait", "--", "sh", "say.sh")
    assert sorted(job.logs().split()[-1] for job in preempt.jobs()) == ["1", "2"]
    assert len(s3.glob(f"jobs/{kube.namespace}/**/*.tar")) == 1
    terminal.preempt("rm", *(job.id for job in preempt.jobs()))
    assert not s3.find(f"jobs/{kube.namespace}")
