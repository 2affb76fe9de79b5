import itertools
import json

import pytest
from rigs import terminal
from rigs.jobs import configure, queue, reports_of, shut_the_laptop
from rigs.runpod import KEY
from rigs.waiting import until

from jupyter_preempt.formats.attempt_report import read_attempts
from jupyter_preempt.formats.run_layout import RunLayout
from jupyter_preempt.store.jobs import Store

pytestmark = pytest.mark.confined


def statuses(runpod):
    return [record["status"] for record in runpod.records.values()]


def test_it_rents_what_was_asked_for_despite_rate_limits_and_a_lost_answer(runpod):
    runpod.sold_out, runpod.lost_answers, runpod.throttled = {"NVIDIA A100 80GB PCIe"}, 1, 2
    job = terminal.succeeds(queue("x = 1", gpus="a100:2", disk="80G", image="my/image:1"))
    assert "a pod on demand, at $3.28 to $3.78 an hour" in job.status()["notes"][0]
    (pod,) = runpod.records.values()
    assert (pod["gpu"], pod["image"]) == ({"id": "NVIDIA A100-SXM4-80GB", "count": 2}, "my/image:1")
    made = [body for _, _, *call, body in runpod.calls if call == ["POST", "/v2/network-volumes"]]
    assert made[-1] == {"name": pod["name"], "size": 80, "dataCenter": "EU-RO-1"}
    assert list(runpod.volumes) == ["vol1"]
    assert (pod["mounts"], pod["status"]) == (
        {"network": [{"volumeId": "vol3", "path": "/workspace"}]},
        "TERMINATED",
    )
    assert all(b[0] - a[0] >= 1 for a, b in itertools.pairwise(runpod.calls[:3]))
    holders = [p for p in Store().root.rglob("*") if p.is_file() and KEY.encode() in p.read_bytes()]
    assert KEY not in json.dumps(pod) and [path.parent.name for path in holders] == ["secrets"]


@pytest.mark.soak
def test_with_no_spot_capacity_it_waits_and_rents_nothing_on_demand(runpod):
    configure("spot = true")
    runpod.sold_out = {"NVIDIA A100 80GB PCIe"}
    job = queue("x = 1")
    until(lambda: "no capacity" in job.status()["message"], what=job.status)
    assert not runpod.records
    runpod.sold_out = set()
    terminal.succeeds(job)
    assert [pod.get("spot") for pod in runpod.records.values()] == [True]


@pytest.mark.parametrize(
    ("lines", "options", "message"),
    [
        (["spot = true"], "--gpus 4090:1", "offers no spot pod"),
        (["max-price = 1.5"], "", "costs $1.64 an hour, above `max-price`"),
        ([], "--gpus rtx-4009:1", "Did you mean `rtx-4090`?"),
        ([], "--gpus 9", "at most 8"),
        (['volume = "nope"'], "", "no network volume `nope`"),
        (['workdir = "/root"'], "", "Only /workspace outlives"),
    ],
)
def test_what_cannot_be_rented_is_refused(runpod, lines, options, message):
    configure(*lines)
    assert message in terminal.preempt("submit", *options.split(), "--", "true", status=1)


@pytest.mark.parametrize("volume_survives", [True, False])
def test_an_evicted_spot_pod_is_replaced(runpod, gated, volume_survives):
    configure("spot = true")
    runpod.can_resume, runpod.centres = False, {}
    job = gated.queue(every=20)
    terminal.is_safe(job, 20)
    (runpod.stop if volume_survives else runpod.terminate)("pod1")
    terminal.reaches(job, attempt=2)
    until(lambda: runpod.status(1) == "TERMINATED", 90)
    assert gated.assert_exact(job)[1]["first_step"] >= 20
    assert statuses(runpod) == ["TERMINATED"] * 2


@pytest.mark.soak
def test_an_abandoned_pod_with_the_only_copy_stops_itself_and_shows_its_cost(runpod, gated):
    configure('linger = "4s"')
    runpod.can_resume, runpod.has_graphql, runpod.centres = False, False, {}
    job = gated.queue(every="1h")
    terminal.reaches(job, 600)
    shut_the_laptop()
    gated.gate.touch()
    until(lambda: runpod.status(1) == "EXITED")
    assert runpod.calls[-1][1] == "own-pod1"
    until(
        lambda: "Its volume costs about $10.00 a month" in job.status()["message"],
        what=job.status,
    )
    runpod.can_resume = True
    assert len(gated.assert_exact(job)) == 1
    assert statuses(runpod) == ["TERMINATED"]


@pytest.mark.soak
def test_an_abandoned_pod_whose_results_are_in_a_bucket_terminates_itself(runpod, s3, gated):
    configure('linger = "4s"', 'storage = "s3://jobs/runpod"')
    job = gated.queue()
    terminal.reaches(job)
    shut_the_laptop()
    gated.gate.touch()
    until(lambda: runpod.status(1) == "TERMINATED")
    assert len(gated.assert_exact(job)) == len(runpod.records) == 1


@pytest.mark.parametrize("limit", ["max_cost", "max_time"])
@pytest.mark.soak
def test_a_limit_ends_the_pod_with_nobody_at_home(runpod, gated, limit):
    configure('linger = "4s"')
    runpod.centres = {}
    runpod.price_factor = 3600 / 1.64  # A dollar a second.
    job = gated.queue(every="1h", **{limit: {"max_cost": 25, "max_time": "10s"}[limit]})
    terminal.reaches(job)
    shut_the_laptop()
    until(lambda: runpod.status(1) == "EXITED")
    assert job.wait(60) == "stopped" and f"--{limit.replace('_', '-')}" in job.status()["message"]
    job.resume(max_cost=1000, max_time="1h")
    first, second = gated.assert_exact(job)
    assert second["first_step"] == first["last_step"]
    assert statuses(runpod) == ["TERMINATED"] * 2


@pytest.mark.soak
def test_a_new_pod_finds_newer_work_on_the_network_volume(runpod, gated):
    configure('volume = "vol1"')
    job = gated.queue(every=20)
    terminal.reaches(job, 20)
    shut_the_laptop()
    there = RunLayout(runpod.pods["pod1"].job_folder(job))
    step = until(
        lambda: (
            (step := read_attempts(there)[0].saved_step or 0)
            > reports_of(job).attempts()[0].step + 60
            and step
        )
    )
    runpod.terminate("pod1")
    terminal.reaches(job, attempt=2)
    assert gated.assert_exact(job)[1]["first_step"] >= step
    assert runpod.records["pod2"]["dataCenterIds"] == ["EU-RO-1"]


@pytest.mark.soak
def test_a_cancelled_jobs_stopped_pod_is_kept_until_the_job_is_removed(runpod, gated):
    runpod.can_resume, runpod.centres = False, {}
    job = gated.queue()
    terminal.reaches(job)
    shut_the_laptop()
    runpod.stop("pod1")
    job.cancel()
    assert (job.state, statuses(runpod)) == ("cancelled", ["EXITED"])
    assert "$10.00 a month" in job.status()["warnings"][0]
    terminal.preempt("rm", job.id)
    assert statuses(runpod) == ["TERMINATED"]


@pytest.mark.soak
def test_doctor_lists_pods_of_ours_that_no_job_owns(runpod, gated, monkeypatch):
    terminal.reaches(gated.queue())
    assert "runpod: works" in terminal.preempt("doctor", "runpod")
    for name in ("someone else's", "preempt-deadbeef-1"):
        runpod.create({**runpod.records["pod1"], "name": name}, 2.5)
    said = terminal.preempt("doctor", "runpod", status=1)
    assert (
        "preempt-deadbeef-1 (pod3) is running, costs $2.5 an hour" in said
        and said.count("Pod ") == 1
        and "Volume" not in said
    )
    assert "a100-sxm" in terminal.preempt("nodes")
    monkeypatch.setenv("RUNPOD_API_KEY", "wrong")
    assert "refused the key" in terminal.preempt("doctor", "runpod", status=1)
