"""What the client asks of the agent on a pod, and what the agent replies.

A request is one line of JSON: `do` is its class's name in lower case, `folder` is the job's folder,
and its fields follow. A pod keeps the agent of the release that set it up, so these names are part
of the stored format.
"""

from __future__ import annotations

from typing import NamedTuple, TypedDict, Union


class WatchdogSettings(TypedDict):
    """When and how a rented machine ends its own bill."""

    linger: float  # How long an unused machine waits to hear from the client.
    max_unused: float  # How long it may be unused, even if it hears from the client.
    seconds_left: float | None  # Until --max-cost is reached.
    marker: str  # The file that tells the boot timer to leave the machine to the watchdog.
    network_volume: bool  # The job's folder outlives the machine.
    api: str  # RunPod's address. It is empty for other machines, which have the next three.
    power_off: str
    power_off_trial: str  # Succeeds, with no effect, if `power_off` would.
    keeps_its_disk: bool  # It can be started again after `power_off`.


class Adopt(NamedTuple):
    """Make the job's folder this machine's, and drop what a replaced machine has left in it."""

    machine: str
    previous: str | None  # The machine that the job ran on last.
    attempts: int  # How many attempts the client knows of.


class Hello(NamedTuple):
    """Tell the pod that the client is awake. With settings, start its watchdog too."""

    watchdog: WatchdogSettings | None


class Prove(NamedTuple):
    """Try whether the machine may end its own bill. The reply's `failures` say why it may not."""

    watchdog: WatchdogSettings


class Start(NamedTuple):
    """Start the restart loop, unless it is running or has nothing left to do."""

    only_deliver: str | None  # A reason to run no attempt, and only hand over what is there.


class Stop(NamedTuple):
    """End the job: after a last checkpoint, or with `force` at once."""

    force: bool


class Evict(NamedTuple):
    """Send the running attempt a notice, or kill it. The restart loop then starts another."""

    worker: str | None  # Only if this is still the running attempt.
    notice: bool


class Die(NamedTuple):
    """Kill the restart loop, which ends a Kubernetes pod with no notice."""

    worker: str | None  # Only if this is still the running attempt.


class Follow(NamedTuple):
    """Stream the reports as they grow, with a `PodState` at each change and at least each second."""

    have: dict[str, int]  # How much of each report the client has.


class Attend(NamedTuple):
    """Tell a Kubernetes pod that the client is listening. No reply comes until the pod has started.

    The reply's `sent` says whether the file `last` is in the job's folder.
    """

    last: str


class Dismiss(NamedTuple):
    """Tell a Kubernetes pod that the client has all its results, so that it can exit."""


class Pin(NamedTuple):
    """Keep a checkpoint from being pruned while it is downloaded. The reply is a `PinnedCheckpoint`.

    If that one has been pruned already, the newest is pinned in its place.
    """

    name: str


class Leave(NamedTuple):
    """Remove the job's secrets from a machine, and with `finished` its whole folder."""

    finished: bool


AgentRequest = Union[
    Adopt, Hello, Prove, Start, Stop, Evict, Die, Follow, Attend, Dismiss, Pin, Leave
]


class PodState(TypedDict):
    """How a pod is doing."""

    alive: bool  # Its restart loop is running.
    newest: str | None  # The name of its newest checkpoint.
    # The name and the manifest of the newest checkpoint in its bucket or on its volume, as JSON.
    # It is None if that is the same as in the last state.
    stored: str | None


class PinnedCheckpoint(TypedDict):
    """A checkpoint that is ready to be downloaded from `folder`."""

    name: str
    folder: str
    manifest: str
    sizes: dict[str, int]  # Of each piece.


def name_of(kind: type[AgentRequest]) -> str:
    """The value of `do` for this kind of request."""
    return kind.__name__.lower()
