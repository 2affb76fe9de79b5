"""Each fault is caused, and the real scheduler and controllers report it."""

import json
import threading

import pytest
from rigs import terminal
from rigs.jobs import command, configure, queue, record_of
from rigs.waiting import until

from jupyter_preempt.api.status import why

pytestmark = pytest.mark.confined
GPU = "nvidia.com/gpu"


def says(job, *parts, timeout=90):
    def text():
        return why.as_text(job.status())

    until(lambda: all(part in text() for part in parts), timeout, text)
    return text()


def test_a_gpu_job_from_a_missing_plugin_to_a_free_gpu(kube):
    kube.allow_nodes()
    node = kube.add_node({"nvidia.com/gpu.product": "NVIDIA-A100-SXM4-80GB"})
    kube.add_node({"nvidia.com/gpu.product": "NVIDIA-A10"}, gpus=4)
    job = command("true", gpus="a100:1")
    says(job, "the device plugin is missing", f"{node} has NVIDIA-A100-SXM4-80GB")
    job.cancel()

    kube.change_node(node, "status", status={"capacity": {GPU: "2"}, "allocatable": {GPU: "2"}})
    kube.add_pod("greedy", {GPU: 2}, nodeName=node)
    (row,) = [line for line in terminal.preempt("nodes").splitlines() if line.startswith(node)]
    assert "NVIDIA-A100-SXM4-80GB 0/2" in row
    job.resume()
    says(job, "No GPU is free", f"{kube.namespace}/greedy holds 2 on {node}")
    assert (job.state, job.status()["message"]) == ("queued", "No GPU is free.")
    (finding,) = json.loads(terminal.preempt("why", job.id, "--json"))
    assert f"Insufficient {GPU}" in finding["evidence"][0] and "priority-class" in finding["fix"]

    (pod,) = kube.pods(job, "Pending")
    about = {"kind": "Pod", "namespace": kube.namespace, "name": pod["metadata"]["name"]}
    said = {
        "reason": "TriggeredScaleUp",
        "message": "pod triggered scale-up: [{a100 1->2 (max: 4)}]",
    }
    kube.create("events", "scale-up", involvedObject=about, **said)
    says(job, "Waiting for the autoscaler", "a100 1->2")
    kube.call("DELETE", "pods", "greedy")
    terminal.succeeds(job)


def test_labels_then_a_taint_then_a_full_disk_then_too_few_cpus(kube):
    kube.allow_nodes()
    node = kube.add_node(
        {"pool": "big"}, taints=[{"key": "team", "value": "ml", "effect": "NoSchedule"}]
    )
    configure('node-selector = { pool = "bigg" }', "[profiles.right]", 'backend = "kubernetes"')
    configure('volume = "jobs"', 'node-selector = { pool = "big" }')
    job = command("true")
    says(job, "No node has the labels", "No node has pool=bigg. They have: big.")
    job.cancel()
    job.resume(on="right")
    says(
        job, "a taint that it does not tolerate", f"{node} has team=ml:NoSchedule", "`tolerations`"
    )
    job.cancel()
    configure('tolerations = ["team=ml:NoSchedule"]')
    job.resume(on="right", cpus=64)
    says(job, "No node has enough free cpu")
    job.cancel()
    kube.change_node(
        node, "status", status={"conditions": [{"type": "DiskPressure", "status": "True"}]}
    )
    until(lambda: "disk-pressure" in str(kube.plane.call("GET", "nodes", name=node)["spec"]))
    job.resume(cpus=1)
    says(job, "under disk pressure", f"{node} has a full disk")
    kube.change_node(
        node, "status", status={"conditions": [{"type": "DiskPressure", "status": "False"}]}
    )
    terminal.succeeds(job)


def test_quota_and_a_missing_worker_with_only_the_namespace_s_rights(kube):
    kube.create("resourcequotas", "small", spec={"hard": {f"requests.{GPU}": "0"}})
    kube.add_node(gpus=2)
    until(lambda: kube.call("GET", "resourcequotas", "small")["status"].get("used"))
    job = command("true", gpus=1, nodes=2)
    # When the helper pod goes, the quota is counted anew, which misses a pod that is being admitted.
    until(lambda: not kube.all("pods"))
    kube.call("PATCH", "resourcequotas", "small", {"spec": {"hard": {f"requests.{GPU}": "1"}}})
    says(
        job,
        "A worker is missing: 1 of 2",
        "it has no pod",
        "quota has no room",
        "exceeded quota: small",
    )
    assert not job.status()["attempts"]
    assert "may not list the cluster's nodes" in terminal.preempt("nodes", status=1)
    kube.call("DELETE", "resourcequotas", "small")
    terminal.succeeds(job)


def test_an_unbound_claim_is_told_at_submit_and_can_be_cancelled(kube, capsys):
    kube.add_claim("empty", bound=False)
    configure("[profiles.other]", 'backend = "kubernetes"', 'volume = "empty"')
    job = command("true", on="other")
    assert "has not reached the cluster yet" in capsys.readouterr().out
    says(job, "not bound to a volume", "describe pvc empty")
    job.cancel()
    assert job.state == "cancelled"
    until(lambda: not kube.all("jobs"))


@pytest.mark.kubelet
def test_an_image_that_cannot_be_pulled_or_has_no_python(kube):
    job = command("true", image="localhost:1/missing:1")
    says(job, "The image localhost:1/missing:1 cannot be pulled", "`pull-secrets`")
    job.cancel()
    job = command("true", python="/no/python")
    assert job.wait(200) == "failed"
    says(job, "could not start the job", "/no/python", "Python 3.9 or later")


@pytest.mark.kubelet
def test_out_of_memory_is_final_and_its_fix_works(kube):
    job = queue(
        "import time\nfor i in range(9):\n    big = b'x' * (400 << 20) if i == 6 else b''\n"
        "    time.sleep(bool(big)); big = None",
        mem="300M",
        every=1,
    )
    assert job.wait(200) == "failed"
    says(
        job, "ran out of memory", "OOMKilled", "Its limit was 300 MB", f"resume {job.id} --mem 600M"
    )
    job.resume(mem="600M")
    assert terminal.succeeds(job).status()["attempts"][-1]["first_step"] >= 5
    assert not job.status()["why"]


@pytest.mark.soak
@pytest.mark.kubelet
def test_more_on_the_pod_s_disk_than_it_asked_for(kube):
    job = command("bash", "-c", "head -c 30M /dev/zero > ~/big; sleep 500", disk="10M")
    assert job.wait(400) == "failed"
    says(job, "wrote more to its pod's disk", "ephemeral local storage", "--disk")


@pytest.fixture
def admitting_helpers(kube):
    """As Kueue does with `manageJobsWithoutQueueName`: a helper starts only through a queue."""
    over, admitted = threading.Event(), []

    def admit():
        while not over.wait(0.2):
            for job in kube.all("jobs", labelSelector="kueue.x-k8s.io/queue-name=team-a"):
                if "visit" in (name := job["metadata"]["name"]) and job["spec"]["suspend"]:
                    kube.call("PATCH", "jobs", name, {"spec": {"suspend": False}}, allow=[404])
                    admitted.append(name)

    thread = threading.Thread(target=admit)
    thread.start()
    yield admitted
    over.set()
    thread.join()


def test_kueue_holds_it_back_admits_it_and_takes_it_back(kube, gated, admitting_helpers):
    """Kueue does not run here. The test writes what its documentation says that it does."""
    schema = {"openAPIV3Schema": {"type": "object", "x-kubernetes-preserve-unknown-fields": True}}
    spec = {
        "group": "kueue.x-k8s.io",
        "scope": "Namespaced",
        "names": {"plural": "workloads", "kind": "Workload"},
    }
    spec["versions"] = [{"name": "v1beta1", "served": True, "storage": True, "schema": schema}]
    definition = {"metadata": {"name": "workloads.kueue.x-k8s.io"}, "spec": spec}
    kube.plane.call("POST", "customresourcedefinitions", body=definition, allow=[409])
    configure('queue = "team-a"')
    job = gated.queue()
    queued = kube.all("jobs", labelSelector="kueue.x-k8s.io/queue-name=team-a")
    (made,) = (job for job in queued if "visit" not in job["metadata"]["name"])
    assert admitting_helpers
    why_not = "couldn't assign flavors to pod set main: insufficient unused quota for cpu"
    workload = {
        "apiVersion": "kueue.x-k8s.io/v1beta1",
        "kind": "Workload",
        "metadata": {"name": "w", "labels": {"kueue.x-k8s.io/job-uid": made["metadata"]["uid"]}},
        "status": {
            "conditions": [
                {
                    "type": "QuotaReserved",
                    "status": "False",
                    "reason": "Pending",
                    "message": why_not,
                }
            ]
        },
    }
    until(lambda: kube.call("POST", "workloads", body=workload, allow=[404]))
    says(job, "Waiting for Kueue to admit it from the queue team-a", why_not)

    def suspend(value):
        kube.call("PATCH", "jobs", made["metadata"]["name"], {"spec": {"suspend": value}})

    suspend(False)
    terminal.reaches(job, 10)
    suspend(True)
    says(job, "recovering", "Waiting for Kueue")
    suspend(False)
    first, second = gated.assert_exact(job)
    assert second["first_step"] == first["last_step"]
    assert len(record_of(job).launches) == 1, "a new Job would have lost its place"
