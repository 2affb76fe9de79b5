"""Whatever takes a pod away, the cluster alone brings the job to its uninterrupted result."""

import pytest
from rigs import terminal
from rigs.jobs import configure, queue, record_of, reports_of, shut_the_laptop
from rigs.waiting import until

from jupyter_preempt.api.lifecycle import control
from jupyter_preempt.backends import backend_named
from jupyter_preempt.model.observations import Ended, Running
from jupyter_preempt.model.records import Ending, changed
from jupyter_preempt.store.jobs import Store
from jupyter_preempt.store.leases import Lease
from jupyter_preempt.supervisor.steps import Steps
from jupyter_preempt.supervisor.targets import target_of

pytestmark = pytest.mark.confined


def evict(kube, pod):
    kube.evict(pod)


def drain(kube, pod):
    only_ours = (
        f"--pod-selector=batch.kubernetes.io/job-name={pod['metadata']['labels']['job-name']}"
    )
    kube.plane.kubectl("drain", kube.node, "--delete-emptydir-data", only_ours)
    kube.plane.kubectl("uncordon", kube.node) if kube.is_real else kube.add_node()


def preempt_by_priority(kube, pod):
    urgent = {"metadata": {"name": kube.namespace}, "value": 1000}
    kube.plane.call("POST", "priorityclasses", body=urgent)
    cpus = kube.plane.call("GET", "nodes", name=kube.node)["status"]["allocatable"]["cpu"]
    kube.add_pod("urgent", {"cpu": cpus}, priorityClassName=kube.namespace, command=["true"])


def delete_by_force(kube, pod):
    name = pod["metadata"]["name"]
    kube.plane.kubectl("-n", kube.namespace, "delete", "pod", name, "--force", "--wait=false")


def ends_unwatched(kube, job):
    def condition():
        (found,) = kube.all("jobs", labelSelector=f"jupyter-preempt/job={job.id}")
        return (
            next(
                (
                    c["type"]
                    for c in found["status"].get("conditions", ())
                    if c["type"] in ("Complete", "Failed")
                ),
                None,
            )
            and found
        )

    found = until(condition, 250, kube.story)
    assert not Lease(Store()).holder()
    return found["status"]


@pytest.mark.kubelet
@pytest.mark.parametrize(
    "disrupt",
    [
        evict,
        delete_by_force,
        *(pytest.param(way, marks=pytest.mark.soak) for way in (drain, preempt_by_priority)),
    ],
)
def test_with_the_supervisor_dead_the_result_is_the_uninterrupted_one(kube, gated, disrupt):
    gated.end_in_attempt(2)
    job = gated.queue(every=20, cpus=1)
    shut_the_laptop()
    disrupt(kube, kube.steps_in(job, attempt=1))
    status = ends_unwatched(kube, job)
    assert status["succeeded"] == 1
    kube.call("DELETE", "pods")
    first, second = gated.assert_exact(job)
    assert second["first_step"] >= 20
    assert "--- attempt 2 ---" in job.logs()
    if disrupt is not delete_by_force:
        assert not status.get("failed"), "a disruption is a free restart"
        assert second["first_step"] == first["last_step"]
        assert "Leaving at step" in job.logs()


@pytest.mark.kubelet
def test_an_error_in_the_code_is_final_and_is_told_after_the_cluster_has_tidied_up(kube, gated):
    gated.end_in_attempt(2)
    gated.code += "\n1 / 0"
    job = gated.queue()
    shut_the_laptop()
    kube.evict(kube.steps_in(job, attempt=1))
    assert ends_unwatched(kube, job)["conditions"][-1]["reason"] == "PodFailurePolicy"
    kube.call("DELETE", "jobs", body={"propagationPolicy": "Background"})
    assert job.wait(200) == "failed"
    assert "ZeroDivisionError" in job.status()["message"]
    assert len(job.status()["attempts"]) == 2


def test_a_job_that_is_deleted_with_kubectl_saves_and_counts_as_cancelled(kube, gated):
    job = gated.queue(every="1h")
    terminal.reaches(job, 10)
    kube.plane.kubectl(
        "-n", kube.namespace, "delete", "jobs", "-l", f"jupyter-preempt/job={job.id}"
    )
    assert job.wait(100) == "cancelled"
    job.resume()
    first, second = gated.assert_exact(job)
    assert second["first_step"] == first["last_step"]


@pytest.mark.soak
def test_a_node_that_vanishes(kube, gated):
    gated.end_in_attempt(2)
    job = gated.queue(every=20)
    shut_the_laptop()
    kube.steps_in(job, attempt=1)
    kube.add_node()
    kube.kubelets[kube.node].close()
    assert not ends_unwatched(kube, job).get("failed")
    assert gated.assert_exact(job)[1]["first_step"] >= 20


@pytest.mark.soak
def test_the_next_job_after_an_eviction_has_a_grace_period_that_fits(kube, gated):
    job = gated.queue()
    terminal.is_safe(job, 1)
    (pod,) = kube.pods(job)
    assert pod["spec"]["terminationGracePeriodSeconds"] == 120
    kube.evict(pod)
    terminal.reaches(job, attempt=2)
    assert kube.pods(job)[0]["spec"]["terminationGracePeriodSeconds"] == 30
    assert "was evicted" in terminal.preempt("why", job.id)
    until(lambda: len(kube.all("jobs", labelSelector="jupyter-preempt/job")) == 1)


RANKS = """
import os, time, torch, torch.distributed as dist
dist.init_process_group("gloo")
torch.manual_seed(dist.get_rank())
total, step = torch.zeros(4), 0
while step < 400 or step % 50:
    draw = torch.rand(4); dist.all_reduce(draw); total += draw; step += 1
    time.sleep(0.05 * (os.environ["JUPYTER_PREEMPT_ATTEMPT"] < "3"))
result = total.tolist()
"""


@pytest.mark.soak
def test_two_nodes_lose_a_pod_each_with_the_supervisor_dead(kube):
    import torch

    kube.add_node()
    job = queue(RANKS, nodes=2, cpus=3, every=10)
    shut_the_laptop()
    kube.steps_in(job, attempt=1)
    assert len({pod["spec"]["nodeName"] for pod in kube.pods(job)}) == 2
    kube.evict(kube.pods(job)[1])
    delete_by_force(kube, kube.steps_in(job, attempt=2))
    assert ends_unwatched(kube, job)["succeeded"] == 2
    generators, total = [torch.Generator().manual_seed(rank) for rank in (0, 1)], torch.zeros(4)
    for _ in range(400):
        total += sum(torch.rand(4, generator=generator) for generator in generators)
    assert terminal.succeeds(job).pull("result")["result"] == total.tolist()
    assert job.logs().count("Resuming from step") == 2


@pytest.mark.kubelet
@pytest.mark.soak
def test_the_ranks_of_an_indexed_job_meet_again_after_one_is_killed(kube, gated):
    configure("nodes = 2", "ranks = 1")
    gated.end_in_attempt(2)
    gated.code = gated.code.replace("while len(draws) % 50 or", "while len(draws) < 1000 or")
    gated.code = gated.code.replace(
        "time.sleep(0.01)", "time.sleep(0.01 * (os.environ['JUPYTER_PREEMPT_ATTEMPT'] == '1'))"
    )
    job = gated.queue(every=20)
    terminal.is_safe(job, 20)
    delete_by_force(kube, kube.pods(job)[1])
    assert gated.assert_exact(job)[1]["first_step"] >= 20
    assert "Resuming from step" in terminal.preempt("logs", job.id, "--rank", "1")


def test_a_cancel_that_meets_an_eviction_leaves_no_job_behind(kube, gated):
    job, store = gated.queue(), Store()
    terminal.reaches(job, 10)
    shut_the_laptop()
    (pod,) = kube.pods(job)
    backend, target = backend_named("kubernetes"), target_of(store, store.read(job.id))
    assert isinstance(backend.poll([target])[0], Running)
    kube.evict(pod)
    seen = until(lambda: isinstance(found := backend.poll([target])[0], Ended) and found)
    assert kube.all("jobs", labelSelector="jupyter-preempt/job"), "it waits for its successor"
    record = store.write(changed(target.job, ending=Ending(state="cancelled", asked=0)))
    Steps(store, reports_of(job)).advance(record, seen)
    assert store.read(job.id).state == "cancelled"
    assert not kube.all("jobs", labelSelector="jupyter-preempt/job")


def test_the_reason_of_a_restart_is_never_dropped(kube, gated):
    gated.end_in_attempt(2)
    job, told = gated.queue(), []
    terminal.reaches(job, 10)
    control.evict(Store(), job.id, notice=30)

    def has_ended():
        record = record_of(job)
        told.append([finding.summary for finding in record.findings if finding.past])
        return not record.active

    until(has_ended, 200)
    assert job.state == "succeeded"
    assert [summaries for summaries in told if summaries != ["A pod was deleted."]] == []
