"""Listed hosts, a cloud's own commands, data, secrets and spot notices."""

import base64
import contextlib
import os
import random
import re
import subprocess
from pathlib import Path

import psutil
import pytest
from rigs import terminal
from rigs.cloud import Service
from rigs.jobs import command, configure, folder_of, queue
from rigs.s3 import SECRET
from rigs.waiting import until

from jupyter_preempt.model.machines import Machines
from jupyter_preempt.store.jobs import Store
from jupyter_preempt.sync.runtime_archive import runtime_archive

pytestmark = pytest.mark.confined


@pytest.fixture
def listed(cloud):
    def start(count):
        pods = [cloud.new_pod(f"box{n}") for n in range(count)]
        Path("jupyter_preempt.toml").unlink()
        configure(
            'default = "box"', "[profiles.box]", 'backend = "ssh"', 'workdir = "/workspace/w"'
        )
        configure(f"host = {[pod.address for pod in pods]}")
        return pods

    return start


@pytest.mark.soak
def test_the_next_listed_host_takes_over_and_is_left_clean(listed, gated):
    first, second = listed(2)
    assert terminal.preempt("nodes").count("1/1") == 2
    job = gated.queue(every=20)
    terminal.is_safe(job, 20)
    first.destroy()
    terminal.reaches(job, attempt=2)
    bystanders = [p for p in second.processes() if p.name() == "sshd"]
    assert gated.assert_exact(job)[1]["first_step"] >= 20
    assert not list(second.volume.glob("w/[js]*/*"))
    assert bystanders[0].is_running()


def test_a_host_that_restarts_goes_on_from_its_own_disk(listed, gated):
    (pod,) = listed(1)
    job = gated.queue(every=20)
    terminal.is_safe(job, 40)
    pod.stop()
    pod.start(new_key=False)
    terminal.reaches(job, 50, attempt=2)
    assert gated.assert_exact(job)[1]["first_step"] >= 40
    assert len(Machines(folder_of(job).path).all) == 1


def test_a_host_that_has_lost_its_disk_is_set_up_again(listed, gated):
    (pod,) = listed(1)
    job = gated.queue(every=20)
    terminal.is_safe(job, 20)
    pod.stop()
    (pod.volume / "w").rename(pod.volume / "lost")
    pod.start(new_key=False)
    terminal.reaches(job, attempt=2)
    assert gated.assert_exact(job)[1]["first_step"] >= 20


@pytest.mark.soak
def test_a_changed_key_on_the_same_pod_is_refused_and_the_job_can_still_be_cancelled(listed, gated):
    (pod,) = listed(1)
    job = gated.queue()
    terminal.reaches(job)
    pod.stop()
    pod.start(new_key=True)
    until(lambda: "host key of 127.0.0.1 has changed" in job.status()["message"], what=job.status)
    assert "has changed" in terminal.preempt("submit", "--", "true", status=1)
    job.cancel()
    assert (job.state, len(job.status()["attempts"])) == ("cancelled", 1)


def test_data_goes_once_to_each_disk_and_goes_on_where_it_was_cut_off(listed, folder):
    (pod,) = listed(1)
    (folder / "set").write_bytes(data := random.randbytes(24 << 20))
    pod.proxy.rate = 8 << 20
    job = command("cksum", "set", data="set")
    until(lambda: pod.proxy.bytes["up"] > 14 << 20)
    pod.proxy.cut()
    expected = subprocess.run(["cksum", "set"], capture_output=True, text=True).stdout
    assert terminal.succeeds(job).logs() == expected
    assert terminal.succeeds(command("cksum", "set", data="set")).logs() == expected
    runners = 5 * len(runtime_archive())  # Each job's own and its agent's, which the cut repeats.
    assert len(data) < pod.proxy.bytes["up"] < len(data) + runners + (2 << 20)


@pytest.mark.soak
def test_data_that_has_changed_before_a_new_pod_gets_it_is_reported(cloud, gated, folder):
    (folder / "set").write_text("1")
    job = gated.queue(data="set")
    terminal.reaches(job)
    (folder / "set").write_text("12")
    cloud.pod(1).destroy()
    terminal.reaches(job, attempt=2)
    assert "has changed since the job began" in job.status()["warnings"][0]


def test_no_secret_is_in_a_record_a_log_or_a_processs_arguments(cloud, s3, gated, monkeypatch):
    configure('storage = "s3://jobs/secrets"')
    monkeypatch.setenv("TOKEN", token := "token-0123456789")
    gated.code = f"import os; print(os.environ['TOK' + 'EN'])\n{gated.code}"
    job, seen = gated.queue(secret="TOKEN", every=20), set()

    def look():
        for process in psutil.process_iter(["cmdline"]):
            words = " ".join(process.info["cmdline"] or ())
            seen.update(
                [
                    words,
                    *(
                        base64.b64decode(b).decode()
                        for b in re.findall(r"echo (\S+) \| base64", words)
                    ),
                ]
            )
        return job.status()["checkpoint"]["safe"]

    until(look)
    # The job is running and removes folders. `os.walk` passes over those, and `rglob` raises.
    files = [
        Path(folder, name)
        for top in (Store().root, cloud.pod(1).volume)
        for folder, _, names in os.walk(top)
        for name in names
    ]
    for path in files:
        with contextlib.suppress(OSError):
            seen.add("" if path.parent.name == "secrets" else path.read_text(errors="replace"))
    assert job.logs().startswith("<secret:TOKEN>")
    assert [text[:200] for text in seen if token in text or SECRET in text] == []


@pytest.mark.parametrize(
    ("lines", "message"),
    [
        (
            ['provision = "no-such-cloud up"', 'release = "true"'],
            "`provision` command cannot be run",
        ),
        (['provision = "echo it is ready"', 'release = "true"'], "printed `it is ready`"),
    ],
)
def test_a_provision_command_that_cannot_work_fails_the_job(laptop, lines, message):
    configure('default = "pod"', "[profiles.pod]", 'backend = "ssh"', *lines)
    job = queue("x = 1")
    assert job.wait(60) == "failed" and message in job.status()["message"]


class Metadata(Service):
    """The three clouds' metadata services, as their manuals describe them."""

    notice = False

    def answer(self, method, path, query, headers, body):
        match method, path:
            case "PUT", "/latest/api/token" if headers["X-aws-ec2-metadata-token-ttl-seconds"]:
                return 200, "token"
            case "GET", "/latest/meta-data/spot/instance-action" if (
                headers["X-aws-ec2-metadata-token"] == "token"
            ):
                return (
                    (200, {"action": "terminate", "time": "2030-01-01T00:00:00Z"})
                    if self.notice
                    else (404, "")
                )
            case "GET", "/metadata/scheduledevents" if (
                headers["Metadata"] == "true" and query["api-version"]
            ):
                events = [
                    ("Preempt", "other"),
                    ("Freeze", "vm"),
                    *[("Preempt", "vm")] * self.notice,
                ]
                return 200, {
                    "Events": [{"EventType": kind, "Resources": [vm]} for kind, vm in events]
                }
            case "GET", "/metadata/instance/compute/name" if headers["Metadata"] == "true":
                return 200, "vm"
            case "GET", "/computeMetadata/v1/instance/preempted" if (
                headers["Metadata-Flavor"] == "Google"
            ):
                return 200, str(self.notice).upper()
        return 400, ""


@pytest.mark.parametrize(
    "name", ["aws", *(pytest.param(n, marks=pytest.mark.soak) for n in ("azure", "gcp"))]
)
def test_a_spot_notice_costs_no_step(cloud, gated, name):
    with contextlib.closing(Metadata()) as metadata:
        configure(f'cloud = "{name}"', f'notice-url = "{metadata.url}"')
        job = gated.queue(every="1h")
        terminal.reaches(job, 150)
        metadata.notice = True
        until(lambda: cloud.released)
        metadata.notice = False
        terminal.reaches(job, attempt=2)
        first, second = gated.assert_exact(job)
    assert second["first_step"] == first["last_step"] >= 150
