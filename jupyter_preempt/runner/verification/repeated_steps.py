"""Compares the steps that a resume repeats with their first run, as the samples come in."""

from __future__ import annotations

import ast
import os
import random
import sys
import time
from typing import Protocol

from ...formats.attempt_report import events_of_run, read_attempts
from ...formats.bundle import BundleManifest
from ...formats.checkpoints import Checkpoint, attempt_of
from ...formats.event_log import EventSink, events_of_kind
from ...formats.events import ResumeChecked, Warned
from ...formats.exits import RECHECKED
from ...formats.resume_outcomes import (
    LOST,
    NOISE,
    UNSTEADY,
)
from ...formats.run_layout import RunLayout
from ...formats.run_settings import RunSettings
from ..background import activities
from ..system import machine
from . import trail, verdicts
from .glimpses import Number
from .outside_values import OutsideValues

# After a difference, so many more steps are sampled for a second resume to be compared with.
_MORE_STEPS, _MORE_SECONDS = 8, 10.0


class Job(Protocol):
    """What the verifier needs of the attempt."""

    number: int
    rank: int
    step: int
    notice: bool
    layout: RunLayout
    manifest: BundleManifest
    settings: RunSettings
    events: EventSink

    def trees(self) -> list[ast.AST]: ...
    def is_the_users(self, kind: type) -> bool: ...


class Repeat:
    """The steps that a resume repeats: their first run, this one, and that of another resume."""

    def __init__(
        self, job: Job, name: str, checkpoint: Checkpoint, first: verdicts.Samples
    ) -> None:
        self._job = job
        self._resumed_at = checkpoint.step
        self._changes = machine.changes(checkpoint.details["machine"])
        self.first = first
        self.again: dict[int, dict[str, Number]] = {}
        others = trail.resumes_of(job.layout, name, range(attempt_of(name) + 1, job.number))
        self._witness = trail.samples_after(job.layout, others[-1], checkpoint) if others else {}
        self._steps = sorted({*first, *self._witness}, reverse=True)  # Those yet to be sampled.
        self._outside: OutsideValues | None = None
        self._differed: tuple[int, float] | None = None  # At which step, and when.
        self.may_resume_again = job.settings.nodes == 1 and job.manifest.tracked
        self.is_over = False
        self._entropy = _Entropy() if self._witness else None

    @property
    def has_differed(self) -> bool:
        return self._differed is not None

    def next_step(self, step: int) -> int:
        """The step to sample after this one."""
        while self._steps and self._steps[-1] <= step:
            self._steps.pop()
        return step + 1 if self._differed or not self._steps else self._steps[-1]

    def add(self, step: int, values: dict[str, Number]) -> bool:
        """Take this attempt's sample of a step. True if that has been compared, and agrees."""
        self.again[step] = values
        found = verdicts.differences(self.first, {step: values})
        if not self._differed and any(not self._values().is_a_timing(d.label) for d in found):
            self._differed = step, time.monotonic()
        if not self._differed:
            self.is_over = step >= max(self.first)
            return step in self.first
        at, when = self._differed
        has_enough = step >= at + _MORE_STEPS or time.monotonic() - when > _MORE_SECONDS
        if at in self._witness:
            self.is_over = has_enough or step >= max(self._witness)
        else:
            self.is_over = has_enough or not self.wants_a_second_resume()
        return False

    def _values(self) -> OutsideValues:
        self._outside = self._outside or OutsideValues(self._job.trees())
        return self._outside

    def wants_a_second_resume(self) -> bool:
        """Whether one could tell why a step differs. A job takes at most one."""
        if not self._differed or self._differed[0] in self._witness or not self.may_resume_again:
            return False
        layout = self._job.layout
        outcomes = {verdict.outcome for verdict in events_of_run(layout, ResumeChecked)}
        has_had_one = any(attempt.exit == RECHECKED for attempt in read_attempts(layout))
        is_explained = self._changes or activities.gate.names or outcomes & {LOST, NOISE, UNSTEADY}
        return not (is_explained or has_had_one or self._has_been_warned_of())

    def _has_been_warned_of(self) -> bool:
        """Whether this attempt has already named a cause of a difference, such as a changed file."""
        warnings = events_of_kind(self._job.layout.events(self._job.number), Warned)
        return any("result may differ" in warning.text for warning in warnings)

    def stop_watching(self) -> None:
        """Stop counting the draws from the system's entropy."""
        if self._entropy:
            self._entropy.stop()

    def verdict(self) -> ResumeChecked:
        """The verdict on the steps that have been compared."""
        known = verdicts.Circumstances(
            lambda label: self._values().is_a_timing(label),
            lambda label: self._values().is_doubtful(label),
            _is_noisy(),
            self._excuse() if self._differed else "",
        )
        return verdicts.judge(self._resumed_at, self.first, self.again, self._witness, known)

    def _excuse(self) -> str:
        if self._changes:
            return self._changes
        if self._has_been_warned_of():
            return "of what this attempt has warned of"
        earlier = {verdict.outcome for verdict in events_of_run(self._job.layout, ResumeChecked)}
        if NOISE in earlier:
            return "of the GPU's noise from run to run"
        if UNSTEADY in earlier or (self._entropy and self._entropy.was_drawn):
            return "the job is not deterministic"
        if activities.gate.names:
            return "the job's threads or processes take their turns in another order"
        if branch := self._values().steering_branch():
            return f"`if {ast.unparse(branch.test):.80}` depends on something outside the job"
        return ""


class _Entropy:
    """Notices a draw from the system's entropy, as an unseeded generator makes for its seed."""

    def __init__(self) -> None:
        self.was_drawn = False
        self._real = os.urandom
        os.urandom = random._urandom = self._draw  # type: ignore[attr-defined]

    def _draw(self, size: int, /) -> bytes:
        # Temporary files and tokens of libraries take a few bytes too, but not on this account.
        caller = sys._getframe(1).f_globals.get("__name__", "")
        self.was_drawn |= not caller.startswith(("uuid", "multiprocessing", "jupyter_preempt"))
        return self._real(size)

    def stop(self) -> None:
        os.urandom = random._urandom = self._real  # type: ignore[attr-defined]


def _is_noisy() -> bool:
    torch = sys.modules.get("torch")
    if torch and torch.cuda.is_initialized():
        return not torch.are_deterministic_algorithms_enabled()
    return bool(os.environ.get("CUDA_VISIBLE_DEVICES")) and not {"jax", "tensorflow"}.isdisjoint(
        sys.modules
    )
