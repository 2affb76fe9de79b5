"""The events in a launch's journal, `launches/NAME.jsonl`: what happens between its attempts."""

from __future__ import annotations

from typing import NamedTuple

from .event_log import event


@event("end")
class LaunchEnded(NamedTuple):
    """No attempt is to follow in this launch."""

    why: str
    chain: str | None = None  # Under Slurm, the first job of the chain that has ended.


@event("successor")
class SuccessorQueued(NamedTuple):
    """The Slurm job `after` has queued `job`, which runs if it is evicted."""

    job: str
    after: str
    chain: str


@event("doing")
class Preparing(NamedTuple):
    """What a pod is doing before its first attempt."""

    text: str


@event("ready")
class Ready(NamedTuple):
    """A pod has all that the job needs."""

    first_attempt: int | None


@event("notice")
class SpotNotice(NamedTuple):
    """The cloud has announced that it is taking the machine away."""

    cloud: str


@event("sending")
class Uploading(NamedTuple):
    """A checkpoint is on its way to the bucket."""

    bytes: int | None  # That are left.
    rate: float | None = None  # Bytes a second.
    done: bool = False


@event("undelivered")
class UploadFailed(NamedTuple):
    """The pod could not write to the bucket, and tries again."""

    text: str


@event("trouble")
class Trouble(NamedTuple):
    """Something on the pod has failed that the user should know of."""

    text: str
