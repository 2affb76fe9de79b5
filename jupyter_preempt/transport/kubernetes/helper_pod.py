"""A small pod that mounts a volume claim for as long as somebody uses it.

It belongs to a Job with no time to live, so the cluster removes it even if this process is killed.
"""

from __future__ import annotations

import atexit
import contextlib
import copy
import json
import threading
import time
import uuid
from collections.abc import Callable, Iterable, Sequence

from ...formats.errors import PreemptError
from ..base import Frames, NoAnswerError
from .api import Api, Json
from .commands import InPod

PREFIX = "preempt-"
JOB_NAME = "batch.kubernetes.io/job-name"
_REUSE = 8.0  # Well within the time that `runner.remote.idle` waits for the next command.
_START = 600.0  # A node may have to be added, and the image pulled.
_HOPELESS = ("ErrImagePull", "ImagePullBackOff", "InvalidImageName", "CreateContainerConfigError")
_SUITS_THE_IMAGE = ("kubernetes.io/arch", "kubernetes.io/os")
_known: dict[tuple[Api, str], HelperPod] = {}


class HelperPod(InPod):
    """A transport to a volume claim, which starts its helper pod on first use."""

    @classmethod
    def shared(cls, api: Api, claim: str, manifest: Json) -> HelperPod:
        key = api, json.dumps(manifest, sort_keys=True)
        return _known.setdefault(key, cls(api, claim, manifest))

    def __init__(self, api: Api, claim: str | None, manifest: Json) -> None:
        super().__init__(api, "")
        self.name = f"the volume {claim}"
        self.job = ""  # The name of its Job, while there is one.
        self.last_job = ""
        self._claim = claim
        self._manifest = manifest
        self._starting = threading.Lock()
        self._users = 0
        self._used = 0.0
        self._impatient = threading.local()

    def give_up_when(self, condition: Callable[[], object]) -> None:
        """Make this thread's waits for the pod end once `condition` is true."""
        self._impatient.condition = condition

    def _wait(self, deadline: float, trouble: str) -> None:
        if time.monotonic() > deadline or getattr(self._impatient, "condition", bool)():
            raise NoAnswerError(f"No pod could be started to reach {self.name}. {trouble}".strip())

    def pod(self) -> str:
        deadline = time.monotonic() + _START
        while not self._starting.acquire(timeout=0.2):
            self._wait(deadline, "")
        try:
            if not self._pod:
                self._pod = self._start(deadline)
            return self._pod
        finally:
            self._starting.release()

    def _start(self, deadline: float) -> str:
        if not self.job:
            manifest = copy.deepcopy(self._manifest)
            manifest["metadata"]["name"] = self.job = f"{PREFIX}visit-{uuid.uuid4().hex[:12]}"
            self.last_job = self.job
            atexit.register(self.end)
            try:
                self._place(manifest["spec"]["template"]["spec"])
                self._api.create(manifest)
            except PreemptError:
                self.job = ""
                raise
        began, trouble = time.monotonic(), ""
        while True:
            pods = self._api.find("pods", labelSelector=f"{JOB_NAME}={self.job}")
            status = pods[0]["status"] if pods else {}
            if status.get("phase") == "Running":
                return str(pods[0]["metadata"]["name"])
            waited, (reason, trouble) = time.monotonic() - began, _trouble(status)
            has_gone = not pods and waited > 2 and not self._api.get("jobs", self.job)
            if status.get("phase") in ("Failed", "Succeeded") or has_gone:
                self.end()
                deadline = 0
            elif not pods and waited > 5:
                # One that Kueue holds back has events too, but no warning.
                about = f"involvedObject.name={self.job},type=Warning"
                refusals = self._api.find("events", fieldSelector=about)
                trouble = next((event.get("message", "") for event in refusals), "")
            self._wait(0 if reason in _HOPELESS or (trouble and not pods) else deadline, trouble)
            time.sleep(min(0.1 + waited / 10, 5))

    def _place(self, spec: Json) -> None:
        """It stays off the job's costly nodes, unless the volume decides where it has to be."""
        claim = self._claim and self._api.get("persistentvolumeclaims", self._claim)
        if claim and claim["status"].get("phase") != "Bound":
            return  # The first pod to use it settles its zone, which has to suit the job.
        selector = spec.get("nodeSelector", {})
        spec["nodeSelector"] = {key: selector[key] for key in _SUITS_THE_IMAGE if key in selector}
        spec.pop("affinity", None)
        if not claim or "ReadWriteMany" in claim["spec"]["accessModes"]:
            return
        for pod in users_of(self._api, str(self._claim))[:1]:
            here = {"key": "metadata.name", "operator": "In", "values": [pod["spec"]["nodeName"]]}
            terms = {"nodeSelectorTerms": [{"matchFields": [here]}]}
            spec["affinity"] = {
                "nodeAffinity": {"requiredDuringSchedulingIgnoredDuringExecution": terms}
            }
            spec["tolerations"] = pod["spec"].get("tolerations", [])

    def _program(
        self, words: Sequence[str], send: Iterable[bytes], silence: float | None
    ) -> Frames:
        with self._starting:
            if self._pod and not self._users and time.monotonic() - self._used > _REUSE:
                self.end()
            self._users += 1
        try:
            yield from super()._program(words, send, silence)
        except NoAnswerError:
            self._pod = ""  # It is looked for again.
            raise
        finally:
            self._users, self._used = self._users - 1, time.monotonic()

    def leave(self) -> None:
        """Make room on the volume now, unless another thread is using it."""
        if self._starting.acquire(blocking=False):
            try:
                if not self._users:
                    self.end()
            finally:
                self._starting.release()

    def end(self) -> None:
        """Delete the helper pod."""
        job, self.job, self._pod = self.job, "", ""
        atexit.unregister(self.end)
        if job:
            with contextlib.suppress(PreemptError):
                self._api.delete("jobs", job)


def users_of(api: Api, claim: str) -> list[Json]:
    """The pods on a node that mount it."""
    return [
        pod
        for pod in api.find("pods", fieldSelector="status.phase!=Failed,status.phase!=Succeeded")
        for volume in pod["spec"].get("volumes", ())
        if volume.get("persistentVolumeClaim", {}).get("claimName") == claim
        and pod["spec"].get("nodeName")
    ]


def _trouble(status: Json) -> tuple[str, str]:
    states = [s for c in status.get("containerStatuses", ()) for s in c["state"].values()]
    found: Json = next(
        (s for s in (*states, *status.get("conditions", ())) if s.get("message")), {}
    )
    return found.get("reason", ""), found.get("message", "")
