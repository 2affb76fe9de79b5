"""Verifies an attempt's resume, and leaves what the next attempt needs to verify its own."""

from __future__ import annotations

import ast
import contextlib
import itertools
import os
import random
import sys
import threading
import time
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, NoReturn, Protocol

from ...formats.attempt_report import events_of_run, read_attempts
from ...formats.bundle import BundleManifest
from ...formats.checkpoint_details import DIGESTS, DigestDetails
from ...formats.checkpoints import Checkpoint, attempt_of
from ...formats.event_log import EventSink
from ...formats.events import ResumeChecked, ResumedFrom
from ...formats.exits import LEFT_ON_NOTICE, RECHECKED
from ...formats.resume_outcomes import (
    DIFFERS,
    LOST,
    NOISE,
    UNSTEADY,
    UNVERIFIED,
    VERIFIED,
    in_words,
)
from ...formats.run_layout import RunLayout
from ...formats.run_settings import RunSettings
from ..state import rng
from ..state.packing import Packer, Packing
from ..system import machine
from . import digests, glimpses, trail, verdicts
from .glimpses import Number
from .outside_values import OutsideValues
from .pace import Budget, Pace

_NEVER = sys.maxsize
_MOST_VALUES = 64
# After a difference, so many more steps are sampled for a second resume to be compared with.
_MORE_STEPS, _MORE_SECONDS = 8, 10.0
_GENERATORS = {
    "python": "random",
    "numpy": "numpy.random",
    "cuda": "torch.cuda",
    "mps": "torch.mps",
}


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
        self._repeat: _Repeat | None = None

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
        text = f"`{unlike[0]}` has not come back from the checkpoint as it was saved"
        excuse = machine.changes(checkpoint.details["machine"])
        excuse = excuse or ("" if saved["at rest"] else "other threads were running")
        if excuse:
            self._restored = ResumeChecked(DIFFERS, f"{text}, which may be because {excuse}")
        else:
            self._restored = ResumeChecked(LOST, text)

    def resume(self, name: str, checkpoint: Checkpoint, is_refitted: bool) -> None:
        """Begin to verify a resume from the job's own checkpoint."""
        job = self._job
        if not self.is_on:
            return
        job.events.emit(ResumedFrom(name))
        if is_refitted:
            self._say(ResumeChecked(UNVERIFIED, "the hardware has changed"))
            return
        if self._restored and self._restored.outcome == LOST:
            self._say(self._restored)
            return
        if first := trail.samples_after(job.layout, attempt_of(name), checkpoint.step):
            self._repeat = _Repeat(job, name, checkpoint, first)
        else:
            self._say(self._restored or ResumeChecked(UNVERIFIED, "it has nothing to compare with"))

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
        began, step = time.thread_time(), self._job.step
        logged, self._logged = self._logged, {}
        numbers = itertools.chain(
            ((f"logged({k})", v) for k, v in logged.items() if type(v) in (int, float)),
            self._random_states(),
            *(glimpses.numbers_in(n, value, self._job.is_the_users) for n, value in variables),
        )
        values: dict[str, Number] = {}
        with contextlib.suppress(RuntimeError, IndexError):  # Another thread has changed a value.
            values.update(itertools.islice(numbers, _MOST_VALUES))
        self._trail.add(step, values)
        following = self._pace.after_a_sample(step, time.thread_time() - began)
        if repeat := self._repeat:
            if repeat.add(step, values) and len(repeat.again) == 1:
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

    def conclude(self) -> None:
        """Give the verdict on the steps compared so far, or end the attempt to resume once more."""
        repeat, self._repeat = self._repeat, None
        if not repeat:
            return
        repeat.stop_watching()
        verdict = repeat.verdict() if repeat.first.keys() & repeat.again.keys() else None
        verdict = verdict or self._restored
        if verdict and repeat.wants_a_second_resume() and not self._job.notice:
            self._resume_again(verdict)
        if verdict:
            self._say(verdict)
        self.due = self._job.step + 1

    def _say(self, verdict: ResumeChecked) -> None:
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


class _Repeat:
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
        self._witness = (
            trail.samples_after(job.layout, others[-1], checkpoint.step) if others else {}
        )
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
        return not (self._changes or has_had_one or outcomes & {LOST, NOISE, UNSTEADY})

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
        earlier = {verdict.outcome for verdict in events_of_run(self._job.layout, ResumeChecked)}
        if NOISE in earlier:
            return "of the GPU's noise from run to run"
        if UNSTEADY in earlier or (self._entropy and self._entropy.was_drawn):
            return "the job is not deterministic"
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


def _has_other_threads() -> bool:
    """Whether a thread runs that may be changing the job's variables."""
    others = (t for t in threading.enumerate() if t is not threading.current_thread())
    return any(t.name != "preempt" and not type(t).__module__.startswith("tqdm") for t in others)
