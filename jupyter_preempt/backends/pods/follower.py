"""Follows a job on its pod: downloads its reports, and sees that its checkpoints become safe."""

from __future__ import annotations

import contextlib
import json
import time
from collections.abc import Callable
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any

from ...formats import agent_requests as requests
from ...formats.agent_requests import AgentRequest
from ...formats.checkpoints import FINAL
from ...formats.event_log import read_events
from ...formats.launch_events import LaunchEnded, Preparing, Ready, Trouble, UploadFailed, Uploading
from ...formats.pieces import DamagedError
from ...runner.remote.programs import module_arguments
from ...sync import jobs as sync
from ...sync.checkpoint_download import CheckpointDownloader, fetch_pinned, note_stored
from ...sync.progress import TransferProgress
from ...sync.transfer_client import Replies, TransferClient, read_exactly
from ...transport import NoAnswerError
from ..base import Target, until_halted

_SILENCE = 6.0  # The pod speaks every second.
_BUCKET_SILENCE = 30.0
_BETWEEN_TURNS = 2.0


class UnfetchedResultsError(Exception):
    """The machine has results that cannot be fetched."""


class _EnoughError(Exception):
    """Leaves a call without waiting for the rest of its reply."""


class _GiveWayError(Exception):
    """Leaves the stream of reports for a while, because others are waiting for its session."""


class AgentClient:
    """Sends requests to `runner.pod.agent` on one pod."""

    def __init__(self, link: TransferClient, job_id: str, runtime: str | None = None) -> None:
        self.link = link
        self.folder = link.site.folder(job_id)
        self.runtime = runtime or f"{self.folder}/pod/runtime.zip"
        self._sizes: dict[str, int] = {}  # How much of each report `state` need not be sent.

    def _envelope(self, request: AgentRequest) -> dict[str, Any]:
        program = module_arguments(self.runtime, "runner.pod.agent")
        head = {"do": requests.name_of(type(request)), "program": program, "folder": self.folder}
        return {**head, **request._asdict()}

    def ask(self, request: AgentRequest) -> list[dict[str, Any]]:
        """Send a request, and return the lines of the reply."""
        return self.link.ask(detaches=True, **self._envelope(request))

    def follow(self, request: requests.Follow, silence: float) -> AbstractContextManager[Replies]:
        """Open the stream of the pod's reports. It fails after `silence` seconds with no data."""
        return self.link.call(silence=silence, **self._envelope(request))

    def state(self) -> requests.PodState:
        """Ask once how the job stands on the pod, and store none of its reports."""
        found = None
        request = requests.Follow(have=dict(self._sizes))
        with contextlib.suppress(_EnoughError), self.follow(request, _SILENCE) as (lines, stream):
            for line in lines:
                if "state" in line:
                    found = line["state"]
                    raise _EnoughError
                size = sum(map(len, read_exactly(stream, line["size"])))
                self._sizes[line["name"]] = (line["offset"] or 0) + size
        if found is None:
            raise NoAnswerError(f"{self.link.transport.name} did not say how the job stands.")
        return found

    def stop_and_wait(self, folder: Path) -> requests.PodState:
        """End the job on the pod for good, after a last checkpoint. `folder` is the job's, here."""
        self._sizes = sync.report_sizes(folder)
        self.ask(requests.Stop(force=False))
        for is_late in until_halted(0.3):
            if not (state := self.state())["alive"]:
                break
            if is_late:  # What stays is waiting for its bucket, or for us to fetch its checkpoint.
                self.ask(requests.Stop(force=True))
                break
        return state

    def fetch_newest(self, folder: Path) -> None:
        """Download the pod's newest checkpoint into a folder that stands in for the job's."""
        if pinned := self.pin(FINAL):  # If it has not finished, the pod takes its newest.
            fetch_pinned(self.link, pinned, folder)

    def pin(self, name: str) -> requests.PinnedCheckpoint | None:
        """Hold a checkpoint on the pod for a download. None if the pod has none that is whole."""
        for reply in self.ask(requests.Pin(name)):
            sizes = reply.get("sizes")
            return requests.PinnedCheckpoint(
                name=str(reply.get("name")),
                folder=str(reply.get("folder")),
                manifest=str(reply.get("manifest")),
                sizes=sizes if isinstance(sizes, dict) else {},
            )
        return None


class Follower:
    """Keeps the job's folder here up to date with one pod.

    `stop` says whether the job is cancelled: None if not, and True for at once.
    """

    def __init__(
        self,
        target: Target,
        agent: AgentClient,
        name: str,
        progress: TransferProgress,
        stop: Callable[[], bool | None],
    ) -> None:
        self._folder, self._job = target.folder, target.job
        self._agent = agent
        self._journal = target.folder / "launches" / f"{name}.jsonl"
        self._journal_at = 0
        self._progress = progress
        self._stop = stop
        self._stopped: bool | None = None
        self._bucket_fails = False
        self._bucket_moved = time.monotonic()
        self._incoming = CheckpointDownloader(
            self._folder,
            self._job.spec.keep,
            agent.link,
            progress,
            agent.pin,
        )
        self.following = False
        self.heard_at: float | None = None  # By the wall clock, which runs while a laptop sleeps.
        self.heard_all = False  # What the machine had reported when the following began.
        self.doing = ""  # Before its first attempt.
        self.first_attempt: int | None = None
        self.why: str | None = None  # Why the pod's restart loop has ended.

    def close(self) -> None:
        self._incoming.close()

    def pass_on_stop(self) -> None:
        """Send the pod a cancel that it has not been sent yet."""
        if (stop := self._stop()) != self._stopped:
            self._agent.ask(requests.Stop(force=bool(stop)))
            self._stopped = stop

    def follow(self, silence: float = _SILENCE) -> None:
        """Download reports until the pod's restart loop has ended and all that it left is safe."""
        self._bucket_moved = time.monotonic()
        while True:
            try:
                return self._await(self._take_reports(silence), silence)
            except _GiveWayError:
                time.sleep(_BETWEEN_TURNS)

    def _take_reports(self, silence: float) -> str | None:
        """Returns the name of the pod's newest checkpoint."""
        folder, incoming, agent, newest = self._folder, self._incoming, self._agent, None
        request = requests.Follow(have=sync.report_sizes(folder))
        with (
            contextlib.suppress(_EnoughError),
            agent.follow(request, silence) as (lines, stream),
        ):
            self.following = True
            for line in lines:
                self._progress.heard, self.heard_at = time.monotonic(), time.time()
                if "state" not in line:
                    if line["name"].startswith("checkpoints"):
                        raise ValueError("it sent a manifest with no pieces")
                    sync.write_report(folder, line, stream)
                    continue
                state: requests.PodState = line["state"]
                ended_before = self.why
                self.read_journal()
                if state["stored"]:
                    with contextlib.suppress(DamagedError):
                        note_stored(folder, self._job.spec.keep, **json.loads(state["stored"]))
                newest, self.heard_all = state["newest"], True
                if not (self._is_kept_there(incoming.has(newest)) and state["alive"]):
                    incoming.want(newest)
                self.pass_on_stop()
                if ended_before and incoming.has(newest):
                    raise _EnoughError  # The pod may wait for its bucket for ever.
                if state["alive"] and agent.link.transport.is_crowded:
                    raise _GiveWayError
        return newest

    def _is_kept_there(self, all_safe: bool) -> bool:
        if not self._job.worker.storage:
            return bool(self._job.worker.site)
        if all_safe:
            self._bucket_moved = time.monotonic()
        elif time.monotonic() - self._bucket_moved > _BUCKET_SILENCE and not self._bucket_fails:
            self._distrust_bucket("it does not answer")
        return not self._bucket_fails

    def _distrust_bucket(self, why: object) -> None:
        self._bucket_fails = True
        self._progress.show(
            bucket=f"The pod cannot write to its bucket ({why}). Checkpoints come to this machine "
            "meanwhile, so keep it awake."
        )

    def _await(self, newest: str | None, silence: float) -> None:
        while not self._incoming.has(newest):
            if self._incoming.damaged:
                if newest == FINAL:
                    raise UnfetchedResultsError(self._incoming.damaged)
                return
            if time.monotonic() - self._progress.heard > 3:
                self._agent.link.ask("exists", silence=silence, path="/")
                self._progress.heard, self.heard_at = time.monotonic(), time.time()
            time.sleep(0.02)

    def read_journal(self) -> None:
        """Take in the launch events that have arrived since the last call."""
        events, self._journal_at = read_events(self._journal, self._journal_at)
        for _, event in events:
            match event:
                case LaunchEnded(why):
                    self.why = why
                case Preparing(text):
                    self.doing = text
                case Ready(int() as first_attempt):
                    self.doing, self.first_attempt = "", first_attempt
                case Uploading(int() as left, rate, done):
                    self._progress.show(bytes_in_flight=left, rate=rate)
                    self._bucket_moved = time.monotonic()
                    if done:
                        self._bucket_fails = False
                        self._progress.show(bucket="")
                case UploadFailed(text):
                    self._distrust_bucket(text)
                case Trouble(text):
                    self._progress.show(trouble=text)
