"""What a cell knows about the library loops that it calls. `library_loops.tracking` drives them."""

from __future__ import annotations

import time
from collections.abc import Callable, Collection, Mapping
from typing import Any

from ...formats.checkpoint_details import INSIDE, LANDMARK
from ...formats.checkpoints import Checkpoint
from ..checkpointing.attempt import Attempt
from ..flow import set_up_calls

PACKS_OF_A_BASE = ("state", "process", LANDMARK, set_up_calls.PACK)
_BASE_SHARE = 0.02  # Of the job's time, at most, goes to checkpoints taken only as a base.


class Training:
    """One run of a library's loop. Outside a job, and inside another such loop, it does nothing."""

    tracked = False
    place: Any = None  # On a resume, until the first `step`: what that was given at the checkpoint.
    carried: Any = None  # On a resume: what `before_saving` returned at the checkpoint.
    total: int | None = None
    first_step = 0
    _is_on_other_hardware = False  # On a resume, whose loop may then have another length.

    def anchor(self, *roots: Any, leave: Collection[str] = ()) -> None:
        """Name the loop's objects, the model first: after its set-up, and before its callbacks.

        Attributes that are named in `leave` are not saved, since the library makes them again.
        """

    def step(self, place: Any, before_saving: Callable[[], object] | None = None) -> None:
        """Call before each step. On a resume, the first call brings back the state."""

    def log(self, metrics: Mapping[str, Any]) -> None:
        """Record the numbers among these, for the charts and `Job.metrics()`."""

    def warn(self, text: str | None) -> None:
        """Tell the user, once."""


class Trainings:
    """Which library loop an attempt is in, and the checkpoint that serves as its base."""

    def __init__(self, attempt: Attempt) -> None:
        self._attempt = attempt
        self.current: Training | None = None
        self.is_inside_one_that_resumes = False
        self.begun = self.begun_at_base = 0
        self.awaited: tuple[str, Checkpoint] | None = None  # While a resume is on its way there.
        self.base: Checkpoint | None = None
        self.base_taken = time.monotonic()
        self._base_cost = 0.0
        self.was_sharded = False  # Whether the latest loop's model can be saved only inside it.

    def update_base(self) -> None:
        """Take the newest ordinary checkpoint as the base. Call while no write is in flight."""
        last = self._attempt.writer.last
        if last and INSIDE not in last.details and last is not self.base:
            self.base = last
            self._base_cost = self._attempt.writer.stall

    def note_checkpoint(self) -> int:
        """Note that an ordinary checkpoint is being taken. Returns how many loops have begun."""
        self.update_base()
        self.base_taken = time.monotonic()
        self.begun_at_base = self.begun
        return self.begun

    @property
    def wants_a_base(self) -> bool:
        """Whether a checkpoint before the next library call is due, or is cheap enough."""
        attempt = self._attempt
        age = time.monotonic() - self.base_taken
        always = (
            attempt.coordinator or attempt.settings.every_steps or attempt.step >= attempt.alarm
        )
        return bool(always) or age * _BASE_SHARE >= self._base_cost

    def resume_from(self, name: str, checkpoint: Checkpoint) -> Checkpoint | None:
        """Begin a resume. Returns what to restore first: the checkpoint, or its base, or None."""
        self.base = checkpoint
        if INSIDE in checkpoint.details:
            self.awaited = name, checkpoint
            self.base = base_of(checkpoint)
        self.begun = self.begun_at_base = self.base.details.get("trainings", 0) if self.base else 0
        return self.base


def base_of(checkpoint: Checkpoint) -> Checkpoint | None:
    """The base of a checkpoint from inside a library's loop, if it has one."""
    base = checkpoint.details[INSIDE]["base"]
    if base is None:
        return None
    packs = {name: checkpoint.packs[name] for name in PACKS_OF_A_BASE if name in checkpoint.packs}
    # What was appended to outside files since the base stays: it is not going to be written again.
    details = checkpoint.details.copy()
    del details[INSIDE]
    return Checkpoint(base["step"], packs=packs, files=base["files"], details=details)
