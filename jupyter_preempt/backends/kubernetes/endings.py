"""Whether a launch is over, and how. Pure."""

from __future__ import annotations

from ...model.findings import Finding
from ...model.observations import Cause, Ended
from ...model.spec import Spec
from ...runner.unattended.pod_config import NO_CLIENT, OVER
from . import diagnosis
from .cluster import JobObservation
from .manifests import RESTARTED
from .objects import Pod

NOT_STARTED = ("StartError", "ContainerCannotRun")
_LOSSES_BORNE = 2  # By a job of several pods, whose others would have to give up their nodes.


def ending(job_id: str, spec: Spec, observed: JobObservation) -> Ended | None:
    """How the launch has ended, or None if it has not."""
    job, lost = observed.job, [pod for pod in observed.pods if not pod.live]
    if job and job.complete:
        return Ended(Cause.UNKNOWN)
    if fatal := _by_a_fatal_loss(job_id, observed, lost):
        return fatal
    if job is None or job.deleted:
        return Ended(Cause.CANCELLED)
    if not job.failed:
        return None
    for pod in reversed(lost) if job.failed.reason == "PodFailurePolicy" else ():
        if f"/{pod.name} " in job.failed.message:
            return _by_its_own_exit(spec, pod)
    return Ended(Cause.TAKEN_AWAY, findings=tuple(diagnosis.why_lost(job_id, observed)))


def _by_a_fatal_loss(job_id: str, observed: JobObservation, lost: list[Pod]) -> Ended | None:
    """A pod has ended in a way that its replacement would too, such as for lack of memory."""
    running = {pod.index for pod in observed.pods if pod.running}
    latest = {pod.index: pod for pod in lost if pod.index not in running}
    for pod in latest.values():
        if found := diagnosis.fatal(job_id, pod):
            is_memory = diagnosis.out_of_memory(job_id, pod)
            cause = Cause.OUT_OF_MEMORY if is_memory else Cause.REFUSED
            return Ended(cause, f"{found.summary} {found.fix}", (found,))
    return None


def _by_its_own_exit(spec: Spec, pod: Pod) -> Ended | None:
    if not pod.ended or pod.ended.code in (OVER, NO_CLIENT):
        return Ended(Cause.UNKNOWN)
    said = pod.ended.message.strip() or f"Its pod exited with status {pod.ended.code}."
    message = f"The job could not be started:\n{said}"
    if pod.ended.reason not in NOT_STARTED:
        return Ended(Cause.REFUSED, message)
    return Ended(Cause.REFUSED, message, (no_python(spec, pod),))


def no_python(spec: Spec, pod: Pod) -> Finding:
    """The finding for an image that could not start our first process."""
    needs = "`bash` for the profile's `setup`, and " if spec.setup else ""
    return Finding(
        summary=f"The image {pod.image} could not start the job.",
        evidence=[str(pod.ended)],
        fix=f"It needs {needs}Python 3.9 or later as `python3` on its PATH, or where --python says.",
    )


def is_better_relaunched(spec: Spec, observed: JobObservation) -> bool:
    """Whether a new Job would replace the lost pods sooner than the present one.

    The Job controller waits up to ten minutes before it replaces a pod. A new Job does not.

    But a new Job would lose its place with Kueue.
    """
    lost = [pod for pod in observed.pods if not pod.live and pod.phase != "Succeeded"]
    job = observed.job
    if not job or job.queue or job.suspended or len(observed.live) >= spec.nodes:
        return False
    if any(pod.phase == "Succeeded" or _is_final(pod) for pod in observed.pods):
        return False
    return len(lost) > (0 if spec.nodes == 1 else _LOSSES_BORNE)


def _is_final(pod: Pod) -> bool:
    """The Job is about to fail."""
    return bool(pod.ended and not pod.disruption and pod.ended.code not in RESTARTED)
