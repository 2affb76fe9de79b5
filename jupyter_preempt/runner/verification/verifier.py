"""Verifies an attempt's resume, and leaves what the next attempt needs to verify its own."""

from __future__ import annotations

import contextlib
import itertools
import os
import sys
import threading
import time
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, NoReturn

from ...formats.checkpoint_details import DIGESTS, DigestDetails
from ...formats.checkpoints import Checkpoint, attempt_of
from ...formats.events import ResumeChecked, ResumedFrom
from ...formats.exits import LEFT_ON_NOTICE
from ...formats.resume_outcomes import (
    DIFFERS,
    LOST,
    UNVERIFIED,
    VERIFIED,
    in_words,
)
from ..state import rng
from ..state.packing import Packer, Packing
from ..system import machine
from . import digests, glimpses, trail, verdicts
from .glimpses import Number
from .pace import Budget, Pace
from .repeated_steps import Job, Repeat

_NEVER = sys.maxsize
_MOST_VALUES = 64
_GENERATORS = {
    "python": "random",
    "numpy": "numpy.random",
    "cuda": "torch.cuda",
    "mps": "torch.mps",
}


class Verifier:
    """Samples an attempt's steps. After a resume it samples those that the last attempt did."""

    def __init__(self, job: Job) -> None:
        self._job = job
        self.is_on = not job.rank
        self.due = _NEVER  # The step at which `sample` is to be called next.
        self._trail = trail.Trail(job.layout, job.number, job.events)
        self._pace = Pace()
        self._digest_budget = Budget()
        self._logged: dict[str, Any] = {}
        self._random: dict[str, Any] = {}
        self._restored: ResumeChecked | None = None  # The verdict on the restored state.
        self._repeat: Repeat | None = None
        self._has_doubts = False
        self.numbering = 0

    def digests(
        self, variables: Callable[[], Mapping[str, Any]], packer: Packer
    ) -> DigestDetails | None:
        """The digests for a checkpoint that `packer` has packed, if there is time for them."""
        if not self.is_on or (self._digest_budget.wait() and not self._job.notice):
            return None
        began, carried = time.thread_time(), packer.carried.by_type()
        try:
            found = digests.digests_of(variables(), carried, packer.packing)
        except RuntimeError:  # Another thread has changed a container meanwhile.
            return None
        self._digest_budget.spend(time.thread_time() - began)
        return {"variables": found, "carried": carried, "at rest": not _has_other_threads()}

    def check_restored(
        self, checkpoint: Checkpoint, variables: Callable[[], Mapping[str, Any]], packing: Packing
    ) -> None:
        """Compare the variables that have been loaded with the digests of those that were saved."""
        saved = checkpoint.details.get(DIGESTS)
        if not (self.is_on and saved and saved["variables"]):
            return
        found = digests.digests_of(variables(), saved["carried"], packing)
        unlike = [name for name, digest in found.items() if saved["variables"].get(name) != digest]
        if not unlike:
            self._restored = ResumeChecked(VERIFIED, "the restored state equals the saved one")
            return
        unlike.sort(key=lambda name: not digests.is_conclusive(saved["variables"].get(name, "?")))
        text = f"`{unlike[0]}` has not come back from the checkpoint as it was saved"
        excuse = machine.changes(checkpoint.details["machine"])
        excuse = excuse or ("" if saved["at rest"] else "other threads were running")
        if not digests.is_conclusive(saved["variables"].get(unlike[0], "?")):
            text = f"a library has renewed a part of `{unlike[0]}`, so that cannot be compared"
            self._restored = ResumeChecked(UNVERIFIED, text)
        elif excuse:
            self._restored = ResumeChecked(DIFFERS, f"{text}, which may be because {excuse}")
        else:
            self._restored = ResumeChecked(LOST, text)

    def resume(self, name: str, checkpoint: Checkpoint, is_refitted: bool) -> None:
        """Begin to verify a resume from the job's own checkpoint."""
        job, self.numbering = self._job, checkpoint.details.get("numbering", 0)
        if not self.is_on:
            return
        job.events.emit(ResumedFrom(name))
        if is_refitted:
            self.say(ResumeChecked(UNVERIFIED, "the hardware has changed"))
            return
        if self._restored and self._restored.outcome == LOST:
            self.say(self._restored)
            return
        if first := trail.samples_after(job.layout, attempt_of(name), checkpoint):
            self._repeat = Repeat(job, name, checkpoint, first)
        else:
            self.say(self._restored or ResumeChecked(UNVERIFIED, "it has nothing to compare with"))

    def start(self) -> None:
        """Call when the job's code is about to run from `step`."""
        if self.is_on:
            self._random = rng.capture()
            self._plan(self._pace.after_a_checkpoint(self._job.step))

    def log(self, metrics: Mapping[str, Any]) -> None:
        """Take a row of metrics into the next sample."""
        self._logged.update(metrics)

    def sample(self, variables: Iterable[tuple[str, Any]]) -> None:
        """Record the numbers in these variables, and compare them if the step is a repeated one."""
        began, began_by_the_wall, step = time.thread_time(), time.monotonic(), self._job.step
        logged, self._logged = self._logged, {}
        numbers = itertools.chain(
            ((f"logged({k})", v) for k, v in logged.items() if type(v) in (int, float)),
            self._random_states(),
            *(glimpses.numbers_in(n, value, self._job.is_the_users) for n, value in variables),
        )
        values: dict[str, Number] = {}
        with contextlib.suppress(RuntimeError, IndexError):  # Another thread has changed a value.
            values.update(itertools.islice(numbers, _MOST_VALUES))
        self._trail.add(step, values, self.numbering)
        # The tracer's stop for that write takes as long again. Waiting for a busy core is no cost.
        cost = min(time.monotonic() - began_by_the_wall, 2 * (time.thread_time() - began))
        following = self._pace.after_a_sample(step, cost)
        if repeat := self._repeat:
            if (
                repeat.add(step, values)
                and len(repeat.again) == 1
                and values
                and not self._has_doubts
            ):
                self._job.events.emit(repeat.verdict())
            if repeat.is_over:
                self.conclude()
        self._plan(following)

    def _plan(self, following: int) -> None:
        self.due = self._repeat.next_step(self._job.step) if self._repeat else following

    def _random_states(self) -> Iterator[tuple[str, int]]:
        """Those of the global generators that have been drawn from. An unused one may be unseeded."""
        for name, stream in rng.global_streams().items():
            state = stream.get()
            if self._random.get(name, state) != state:
                yield f"state({_GENERATORS.get(name, name)})", glimpses.of_a_state(state)
            self._random[name] = state

    def before_a_checkpoint(self, is_urgent: bool) -> None:
        """A second resume needs the first one's checkpoint to be the newest, so it comes first."""
        if repeat := self._repeat:
            repeat.may_resume_again &= not is_urgent
            if repeat.has_differed:
                self.conclude()

    def after_a_checkpoint(self) -> None:
        """Call when one has been taken."""
        if self._repeat:
            self._repeat.may_resume_again = False
        if self.is_on:
            self._trail.note_checkpoint()
            self._plan(self._pace.after_a_checkpoint(self._job.step))

    def renumber(self) -> None:
        """Call before steps are taken back. Another attempt may do that at another time."""
        self.conclude()
        self.numbering = time.time_ns() // 1000
        self.due = 0 if self.is_on else _NEVER

    def conclude(self) -> None:
        """Give the verdict on the steps compared so far, or end the attempt to resume once more."""
        repeat, self._repeat = self._repeat, None
        if not repeat:
            return
        repeat.stop_watching()
        verdict = repeat.verdict() if repeat.first.keys() & repeat.again.keys() else None
        if not verdict or verdict == verdicts.NO_NUMBERS:
            verdict = self._restored or verdict
        if verdict and repeat.wants_a_second_resume() and not self._job.notice:
            self._resume_again(verdict)
        if verdict:
            self.say(verdict)
        self.due = self._job.step + 1

    def say(self, verdict: ResumeChecked) -> None:
        """Report a verdict, unless it would hide one that has found a difference."""
        if self._has_doubts and verdict.outcome in (VERIFIED, UNVERIFIED):
            return
        self._has_doubts = verdict.outcome not in (VERIFIED, UNVERIFIED)
        self._job.events.emit(verdict)
        words = in_words(*verdict)
        print(f"[preempt] {words[0].upper()}{words[1:]}.", file=sys.__stderr__, flush=True)

    def _resume_again(self, verdict: ResumeChecked) -> NoReturn:
        self._job.events.emit(verdict)
        print(
            "[preempt] A repeated step differs. Resuming once more, to find out why.",
            file=sys.__stderr__,
            flush=True,
        )
        self._job.layout.again(self._job.number).touch()
        os._exit(LEFT_ON_NOTICE)


def _has_other_threads() -> bool:
    """Whether a thread runs that may be changing the job's variables."""
    others = (t for t in threading.enumerate() if t is not threading.current_thread())
    return any(t.name != "preempt" and not type(t).__module__.startswith("tqdm") for t in others)
