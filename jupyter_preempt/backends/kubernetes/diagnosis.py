"""Why a job's pods wait or have ended, from what the cluster says. Pure."""

from __future__ import annotations

import re
from collections.abc import Iterable

from ...model.findings import Finding
from ...model.units import format_size
from .cluster import JobObservation
from .evidence import Evidence
from .objects import Job, Pod
from .unschedulable import why_unplaced

_PULL_ERRORS = ("ErrImagePull", "ImagePullBackOff", "InvalidImageName", "ErrImageNeverPull")
_OVERDUE = 60.0
_DISRUPTIONS = {
    "PreemptionByScheduler": "was preempted by a pod of higher priority",
    "EvictionByEvictionAPI": "was evicted, as when its node is drained",
    "DeletionByTaintManager": "was removed from a node that was tainted or out of reach",
    "DeletionByPodGC": "went with its node",
    "TerminationByKubelet": "was ended by its node, which was shutting down or short of something",
}


def why_waiting(case: Evidence, count: int) -> list[Finding]:
    """Why a Job does not have all its pods running. `count` is how many it should have."""
    job, live = case.observed.job, case.observed.live
    if job and job.suspended:
        return [_suspended(case, job)]
    found = [_about_pod(case, pod) for pod in live]
    refusal = job and case.event(job.name, "FailedCreate", "SuccessfulCreate")
    if len(live) < count and refusal and refusal.reason == "FailedCreate":
        found.append(_not_created(case, refusal.message))
    elif len(live) < count and any(not pod.live for pod in case.observed.pods):
        found.append(
            Finding(
                summary="Waiting for the Job controller to replace a pod.",
                evidence=["It waits 10 s after the first loss and twice as long after each other."],
            )
        )
    there = {pod.index for pod in live if pod.running}
    if there and (missing := sorted(set(range(count)) - there)):
        found.insert(0, _missing(missing, count, live))
    return _distinct(found)


def _distinct(findings: Iterable[Finding | None]) -> list[Finding]:
    return list({finding.summary: finding for finding in findings if finding}.values())


def _missing(missing: list[int], count: int, live: list[Pod]) -> Finding:
    state = {pod.index: f"{pod.name} is {pod.phase}" for pod in live}
    return Finding(
        summary=f"A worker is missing: {count - len(missing)} of {count} pods run, and wait for it.",
        evidence=[f"Node {n}: {state.get(n, 'it has no pod')}." for n in missing[:10]],
        fix="The others hold their nodes meanwhile. A Kueue `queue` admits all of them or none.",
    )


def _suspended(case: Evidence, job: Job) -> Finding:
    said, queue, kubectl = case.admission(job), job.queue, f"kubectl -n {case.namespace}"
    if not (queue or said):
        return Finding(
            summary="The job's Job is suspended.",
            evidence=[f"{job.name} has spec.suspend set."],
            fix="If the cluster queues through Kueue, set `queue` in the profile. Otherwise: "
            f"""{kubectl} patch job {job.name} -p '{{"spec":{{"suspend":false}}}}'""",
        )
    return Finding(
        summary=f"Waiting for Kueue to admit it{f' from the queue {queue}' if queue else ''}.",
        evidence=[
            str(said or "Kueue has said nothing about it yet, or its Workload is hidden from you.")
        ],
        fix=f"`{kubectl} get localqueues` shows the queues and how many wait in each. Asking for "
        "less may get it in sooner.",
    )


def _not_created(case: Evidence, message: str) -> Finding:
    # Each try names another pod.
    message = re.sub(r'^.*?Error creating: (pods "[^"]*" is forbidden: )?', "", message)
    kubectl = f"kubectl -n {case.namespace}"
    if "must specify" in message:
        summary = "The namespace's quota wants every pod to state its needs."
        fix = f"Give what it names: {case.resume('--cpus N --mem SIZE')}."
    elif "quota" in message:
        summary = "The namespace's quota has no room for the pod."
        fix = f"It starts once other pods end. `{kubectl} describe resourcequota` shows the use."
    else:
        summary = "The cluster refuses to create the pod."
        fix = f"Mend the profile or its `template`: {case.resume('--on PROFILE')}."
    return Finding(summary=summary, evidence=[message], fix=fix)


def _about_pod(case: Evidence, pod: Pod) -> Finding | None:
    if pod.due and case.now > pod.due + _OVERDUE:
        return Finding(
            summary="A pod that was told to go has not been seen to, so it is not replaced yet.",
            evidence=[f"{pod.name} is still terminating on {pod.node}, which may be out of reach."],
            fix=f"If the node has gone for good, an administrator can run "
            f"`kubectl delete node {pod.node}`. Or {case.resume()}.",
        )
    if pod.running or pod.due:
        return None
    if not pod.node:
        return why_unplaced(case, pod) if pod.unschedulable else None
    return _about_container(case, pod)


def _about_container(case: Evidence, pod: Pod) -> Finding | None:
    """Why a pod that has its node has not started."""
    if pod.waiting and pod.waiting.reason in _PULL_ERRORS:
        # Of the kubelet's two alternating messages, the shorter is the cause.
        cause = pod.waiting.message.rpartition("ErrImagePull: ")[2]
        return Finding(
            summary=f"The image {pod.image} cannot be pulled.",
            evidence=[f"On {pod.node}: {cause or pod.waiting.reason}"],
            fix=f"Check its name: {case.resume('--image NAME')}. For a private registry, name a "
            "Secret in the profile's `pull-secrets`.",
        )
    if pod.waiting and pod.waiting.message and pod.waiting.reason.endswith("Error"):
        return Finding(
            summary="The pod's container cannot be created.",
            evidence=[str(pod.waiting)],
            fix="Mend what the profile's `template` refers to.",
        )
    said = case.event(pod.name, "FailedAttachVolume", "FailedMount", "Pulling", "Pulled")
    if said and said.reason == "Pulling":
        return Finding(summary=f"Pulling the image {pod.image}.", evidence=[f"On {pod.node}."])
    # Ours are made a moment after the Job.
    if said and said.reason != "Pulled" and not re.search(r"preempt-(given|secrets)", said.message):
        return Finding(
            summary="A volume cannot be mounted.",
            evidence=[str(said)],
            fix="A ReadWriteOnce claim serves one node at a time, and takes minutes to leave a node "
            "that has gone. Use a ReadWriteMany claim, or `storage`.",
        )
    return None


def out_of_memory(job_id: str, pod: Pod) -> Finding | None:
    if not (pod.ended and pod.ended.reason == "OOMKilled"):
        return None
    limit = (
        f"Its limit was {format_size(pod.memory_limit)}."
        if pod.memory_limit
        else "It had no limit."
    )
    more = f"{-(-2 * pod.memory_limit >> 20)}M" if pod.memory_limit else "SIZE"
    return Finding(
        summary="The job ran out of memory.",
        evidence=[f"{pod.name} on {pod.node} was OOMKilled. {limit} Files in /dev/shm count too."],
        fix=f"`preempt resume {job_id} --mem {more}` goes on from its last checkpoint.",
    )


def _disk(job_id: str, pod: Pod) -> Finding | None:
    said = pod.stopped
    if not (said and said.reason == "Evicted"):
        return None
    if not re.search(r"ephemeral|DiskPressure|EmptyDir", said.message):
        return None
    own = pod.disruption is None and "DiskPressure" not in said.message
    return Finding(
        summary="The job wrote more to its pod's disk than it may."
        if own
        else f"A pod was evicted because the disk of {pod.node} was full.",
        evidence=[f"{pod.name}: {said.message.strip()}"],
        fix=f"`preempt resume {job_id} --disk SIZE` reserves more. A `volume` takes the environment "
        "and the checkpoints off the node's disk.",
        past=not own,
    )


def fatal(job_id: str, pod: Pod) -> Finding | None:
    """Why a pod has ended, if its replacement would end in the same way."""
    found = out_of_memory(job_id, pod) or _disk(job_id, pod)
    return found if found and not found.past else None


def why_lost(job_id: str, observed: JobObservation) -> list[Finding]:
    """Why the latest pod that was taken away has gone."""
    for pod in reversed(observed.pods):
        if pod.live or pod.phase == "Succeeded":
            continue
        if found := out_of_memory(job_id, pod) or _disk(job_id, pod):
            return [found.model_copy(update={"past": True})]
        if said := pod.disruption or pod.stopped:
            what = _DISRUPTIONS.get(said.reason, "was taken away")
            return [Finding(summary=f"A pod {what}.", evidence=[f"{pod.name}: {said}"], past=True)]
        if pod.due:
            evidence = [f"{pod.name}, on {pod.node or 'no node'}."]
            return [Finding(summary="A pod was deleted.", evidence=evidence, past=True)]
    return []
