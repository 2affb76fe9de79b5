"""No bill is without a bound, and none is ended at the cost of the only copy."""

import pytest
from rigs import terminal
from rigs.jobs import command, configure, folder_of, queue, shut_the_laptop
from rigs.waiting import until

from jupyter_preempt.model.machines import Machines
from jupyter_preempt.runner.pod.folder import MAX_COST, PodFolder

pytestmark = pytest.mark.confined


def statuses(runpod):
    return [record["status"] for record in runpod.records.values()]


def test_a_pod_that_nobody_logs_in_to_ends_itself(runpod):
    configure('max-unused = "4s"')
    runpod.is_reachable = False
    queue("x = 1")
    until(lambda: runpod.status(1) == "RUNNING")
    shut_the_laptop()
    until(lambda: runpod.status(1) == "TERMINATED")
    assert runpod.calls[-1][1] == "own-pod1"


@pytest.mark.parametrize("way", ["rest", pytest.param("graphql", marks=pytest.mark.soak)])
def test_an_abandoned_pod_ends_itself_and_its_volume_gives_the_results(runpod, gated, way):
    configure('linger = "4s"')
    runpod.own_key_opens, runpod.has_graphql = {way}, way == "graphql"
    job = gated.queue(every="1h")
    terminal.reaches(job, 60)
    shut_the_laptop()
    gated.gate.touch()
    until(lambda: runpod.status(1) == "TERMINATED")
    assert len(gated.assert_exact(job)) == 1
    assert "cpu" in runpod.records["pod2"] and statuses(runpod) == ["TERMINATED"] * 2
    assert list(runpod.volumes) == ["vol1"]


def test_a_pod_that_may_not_end_itself_is_given_back_before_the_job_starts(runpod):
    runpod.own_key_opens = set()
    job = queue("x = 1")
    assert job.wait(60) == "failed" and not job.status()["attempts"]
    assert "could not end its own bill" in job.status()["message"]
    assert statuses(runpod) == ["TERMINATED"] and list(runpod.volumes) == ["vol1"]


@pytest.mark.soak
def test_max_cost_holds_with_no_watchdog(runpod, gated):
    configure("watchdog = false")
    runpod.price_factor, runpod.own_key_opens = 3600 / 1.64, set()  # A dollar a second.
    job = gated.queue(max_cost=20)
    assert job.wait(90) == "stopped" and "--max-cost" in job.status()["message"]
    assert statuses(runpod) == ["TERMINATED"]


def test_a_provisioned_machine_powers_off_and_is_woken_for_its_results(cloud, gated):
    configure('linger = "4s"')
    job = gated.queue(every="1h")
    assert "may still bill" in " ".join(job.status()["notes"])
    terminal.reaches(job, 60)
    shut_the_laptop()
    gated.gate.touch()
    until(lambda: not cloud.pod(1).running)
    assert len(gated.assert_exact(job)) == 1
    assert cloud.released == cloud.pods and len(cloud.pods) == 1


COUNTER = """
[ -e n ] && exec cat n
echo 1 > n; until [ -e "$0" ]; do sleep 0.1; done; echo 11 > n; touch "$0.seen"; sleep 600
"""


@pytest.mark.parametrize("end", ["max-cost", pytest.param("cancel", marks=pytest.mark.soak)])
def test_a_machine_that_is_off_is_woken_for_its_work_when_the_job_is_ended(
    cloud, folder, tmp_path, end
):
    configure("price = 3600.0", 'linger = "4s"')
    job = command("bash", "-c", COUNTER, str(tmp_path / "gate"), max_cost=1000)
    until(lambda: job.status()["checkpoint"]["safe"], what=job.status)
    shut_the_laptop()
    (tmp_path / "gate").touch()
    until((tmp_path / "gate.seen").exists)
    pod = cloud.pod(1)
    on_the_pod = PodFolder(pod.job_folder(job))
    on_the_pod.stop.write_text(MAX_COST)  # As the watchdog does.
    on_the_pod.layout.notice(1).touch()
    until(lambda: not pod.running)
    if end == "cancel":
        job.cancel()
    else:  # An hour goes by.
        machines = Machines(folder_of(job).path)
        machines.save(machines.all[0], since=machines.all[0].since - 3600)
    assert job.wait(120) == ("cancelled" if end == "cancel" else "stopped")
    job.pull()
    assert (folder / "n").read_text() == "11\n"
    assert cloud.released == cloud.pods == [pod]


def test_a_provisioned_machine_that_nobody_logs_in_to_powers_off(cloud):
    configure('max-unused = "4s"')
    cloud.is_reachable = False
    command("true")
    assert cloud.pod(1).running
    shut_the_laptop()
    until(lambda: not cloud.pod(1).running)
    assert not cloud.released


def test_a_profile_whose_results_a_power_off_could_destroy_is_refused(laptop):
    configure('default = "p"', "[profiles.p]", 'backend = "ssh"')
    configure('provision = "echo host"', 'release = "true"')
    assert "`wake` command" in terminal.preempt("submit", "--", "true", status=1)


@pytest.mark.soak
def test_a_machine_that_cannot_power_off_is_given_back(cloud):
    cloud.programs["sudo"] = "echo a password is required >&2; exit 1"
    job = command("true")
    assert job.wait(60) == "failed" and "a password is required" in job.status()["message"]
    assert cloud.released == cloud.pods


@pytest.mark.soak
def test_spares_that_never_answer_are_given_back_and_the_old_machine_is_kept(cloud, gated):
    configure('max-unused = "15s"')
    job = gated.queue(every=20)
    terminal.is_safe(job, 20)
    cloud.is_reachable = False
    cloud.pod(1).proxy.close()
    assert job.wait(200) == "failed" and "allows SSH" in job.status()["message"]
    assert cloud.released == cloud.pods[1:] and len(cloud.pods) == 4


@pytest.mark.soak
def test_a_set_up_that_keeps_failing_ends_with_the_machines_release(cloud, s3, monkeypatch):
    configure('max-unused = "20s"')
    s3.pipe("jobs/sets/one", b"1")
    monkeypatch.setenv("PREEMPT_POD_AWS_ENDPOINT_URL", "http://127.0.0.1:9")
    monkeypatch.setenv("PREEMPT_POD_AWS_ACCESS_KEY_ID", "any")
    monkeypatch.setenv("PREEMPT_POD_AWS_SECRET_ACCESS_KEY", "any")
    job = command("true", data="s3://jobs/sets/one")
    assert job.wait(280) == "failed"
    assert cloud.released == cloud.pods and len(cloud.pods) == 1
