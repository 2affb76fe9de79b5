"""Keeps the connection to a job's first pod for as long as that runs."""

from __future__ import annotations

import contextlib
import logging
import threading
from collections.abc import Callable

from ...formats import agent_requests as requests
from ...formats.errors import PreemptError
from ...model.records import Site
from ...runner.kubernetes.paths import ROOT, RUNTIME
from ...runner.unattended.pod_config import READY
from ...sync.checkpoint_download import local_trouble
from ...sync.progress import TransferProgress
from ...sync.transfer_client import TransferClient
from ...transport import NoAnswerError, RefusedError
from ...transport.kubernetes.api import Api, ApiError
from ...transport.kubernetes.commands import InPod
from ..base import Target
from ..pods.follower import AgentClient, Follower, UnfetchedResultsError
from . import delivery, manifests

log = logging.getLogger(__name__)
_SILENCE = 30.0


def agent_in(
    api: Api, pod: str, target: Target, progress: TransferProgress | None = None
) -> AgentClient:
    """A client for the agent in this pod."""
    site = Site(root=ROOT, python=manifests.python_of(target.job.spec))
    return AgentClient(TransferClient(InPod(api, pod), site, progress), target.job.id, RUNTIME)


class PodConnection:
    """A thread that follows one pod, and sends it the job if no claim or bucket has that.

    `before` downloads what earlier pods have left, where this pod does not have it.
    """

    def __init__(
        self,
        api: Api,
        pod: str,
        target: Target,
        progress: TransferProgress,
        stop: Callable[[], bool | None],
        before: Callable[[], object],
    ) -> None:
        self.pod = pod
        self.trouble = ""  # Set while it is out of reach.
        self.refusal = ""  # Why the job cannot go on.
        self.heard_the_end = False
        self._target = target
        self._progress = progress
        self._before = before
        self._agent = agent_in(api, pod, target, progress)
        self.follower = Follower(target, self._agent, pod, progress, stop)
        self._closed = threading.Event()
        self._thread = threading.Thread(target=self._run, name=pod, daemon=True)
        self._thread.start()

    def close(self) -> None:
        """Stop following a pod that has ended, after a short wait for its last reports."""
        self._closed.set()
        self._thread.join(5)
        self.follower.close()

    def _run(self) -> None:
        pause = 0.1
        while not (self.heard_the_end or self._closed.is_set()):
            try:
                self._attend()
            except (NoAnswerError, RefusedError) as error:
                self.trouble = str(error)
            except UnfetchedResultsError as error:  # The pod stays, with the only copy.
                self._progress.show(trouble=str(error))
            except OSError as error:
                self._progress.show(trouble=local_trouble(error, self._target.folder))
            except Exception:  # The job is running, and must not be left alone for this.
                log.exception("%s", self.pod)
            self._closed.wait(pause := min(1.3 * pause, 5))

    def _attend(self) -> None:
        worker, said = self._target.job.worker, self._agent.ask(requests.Attend(READY))
        if not said:
            return
        self.trouble = ""
        self.follower.pass_on_stop()
        if not (worker.site or worker.storage or said[0].get("sent")):
            self._send()
        self._before()
        self.follower.follow(_SILENCE)
        if self.follower.why:
            self.heard_the_end = True
            with contextlib.suppress(PreemptError):
                self._agent.ask(requests.Dismiss())

    def _send(self) -> None:
        self.follower.doing = "Sending the job to its pod."
        sending = threading.Event()
        threading.Thread(target=self._keep_it_waiting, args=(sending,), daemon=True).start()
        try:
            delivery.to_pod(self._target, self._agent.link)
        except RefusedError as error:
            self.refusal = "" if isinstance(error, ApiError) else str(error)
            raise
        finally:
            sending.set()

    def _keep_it_waiting(self, sent: threading.Event) -> None:
        while not sent.wait(self._target.job.spec.linger / 4):
            with contextlib.suppress(PreemptError):
                self._agent.ask(requests.Attend(READY))
