"""What the parts of a pod's driver know together about one launch."""

from __future__ import annotations

import time
from dataclasses import dataclass

from ...formats.bundle import checkpoints_in
from ...formats.checkpoints import FINAL
from ...model.observations import Cause, Ended
from ...model.spec import Spec
from ...sync.progress import TransferProgress
from ..base import Target
from . import boot_timer


class LaunchOverError(Exception):
    """Ends the driver's work on a launch."""

    def __init__(self, cause: Cause, text: str = "") -> None:
        self.ended = Ended(cause, text)


@dataclass
class LaunchState:
    """It is kept in memory only. What must outlast the supervisor is in `machines.json`."""

    target: Target
    progress: TransferProgress
    stop: bool | None  # None until a cancel. Then, whether that was forced.
    activity: str = ""  # What the driver is doing, for the user.
    silence: str = ""  # Why the machine does not answer.
    needs_login: bool = False
    in_touch: float | None = None  # By the wall clock, which runs while a laptop sleeps.

    @property
    def spec(self) -> Spec:
        return self.target.job.spec

    @property
    def is_cancelled(self) -> bool:
        return self.stop is not None

    @property
    def patience(self) -> float:
        """The seconds that a machine gets to start."""
        return boot_timer.seconds_to_answer(self.spec)

    def silent_for(self) -> float:
        """The seconds since the machine was last heard."""
        return time.monotonic() - self.progress.heard

    def has_results(self) -> bool:
        """Whether the job's results are safe at this end."""
        return checkpoints_in(self.target.folder).path(FINAL).exists()
