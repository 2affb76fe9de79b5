"""The events that an attempt reports, in the files of its folder."""

from __future__ import annotations

from typing import Any, NamedTuple

from .event_log import event

# In events.jsonl


@event("start")
class Start(NamedTuple):
    """The attempt's monitor has started."""

    launch: str | None
    host: str | None = None
    pid: int | None = None
    worker: str | None = None  # The scheduler's name for it, such as Slurm's JOB.STEP.


@event("process")
class ProcessStarted(NamedTuple):
    """The process that runs the user's code has started."""

    pid: int
    command: bool  # It runs a command, and not a cell.


@event("running")
class Running(NamedTuple):
    """The set-up and any restore are over, and the job's own code runs from `step`."""

    step: int | None
    logged: int = 0  # How many rows of metrics the earlier attempts have left.
    displayed: int = 0  # The same for events in `displays.jsonl`.
    steered: int = 0  # And for cells from `preempt exec`.


@event("progress")
class Progress(NamedTuple):
    """The job has reached `step`."""

    step: int | None
    total: int | None = None
    peak_memory: int | None = None
    cpu_seconds: float | None = None


@event("call")
class LongCall(NamedTuple):
    """The job has been in one statement for a while. With no `work`, it no longer is."""

    work: str | None  # Such as "`study.optimize`".
    place: str | None
    obstacle: str | None  # Why no checkpoint could be taken there, if one has been tried.


@event("heartbeat")
class Heartbeat(NamedTuple):
    """The attempt is alive."""


@event("paused")
class Paused(NamedTuple):
    """The attempt has been suspended for this long, which counts towards no limit."""

    seconds: float


@event("saving")
class Saving(NamedTuple):
    """A checkpoint is being written."""

    name: str
    step: int
    bytes: int


@event("checkpoint")
class Saved(NamedTuple):
    """A checkpoint has been committed."""

    name: str
    step: int | None
    bytes: int
    copied: int = 0  # Bytes that the training thread had to copy.
    changed: int = 0  # Bytes that no earlier checkpoint held.
    stall: float = 0.0  # Seconds for which the training waited.
    seconds: float = 0.0  # From its start to its commit.
    stop: float | None = None  # For one inside a long call: the `time` in its details.


@event("unsaved")
class NotSaved(NamedTuple):
    """A checkpoint could not be written."""


@event("peaks")
class PeakUsage(NamedTuple):
    """The highest value so far of each kind of `Usage`."""

    values: dict[str, Any]


@event("gpu")
class GpuIdle(NamedTuple):
    """The GPU has been idle for `seconds`, or is busy again."""

    idle: bool
    seconds: float
    values: dict[str, Any]


@event("stalled")
class Stalled(NamedTuple):
    """The job has taken no step for far longer than usual."""

    step: int
    seconds: float
    usual: float | None  # The longest that a step had taken.
    stack: str


@event("unstalled")
class Unstalled(NamedTuple):
    """A job that had stalled has taken a step."""


@event("diverged")
class Diverged(NamedTuple):
    """A loss is no longer finite."""

    name: str
    value: str
    step: int
    finite_at: int | None


@event("finite")
class FiniteAgain(NamedTuple):
    """The loss that had diverged is finite again."""


@event("tracker")
class TrackerRun(NamedTuple):
    """MLflow or W&B has given a run its id, under which later attempts go on."""

    run: str
    id: str | None


@event("rehearsed")
class Rehearsed(NamedTuple):
    """One run of `--rehearse` has reached its last step."""

    digests: dict[str, Any]  # A fingerprint of each variable.
    step: int
    seconds: float | None  # For one step.
    memory: int
    gpu_memory: int | None


@event("resumed")
class ResumedFrom(NamedTuple):
    """The attempt goes on from the job's checkpoint of this name."""

    checkpoint: str


@event("checked")
class ResumeChecked(NamedTuple):
    """What the check of the attempt's resume has found so far. See `resume_outcomes`."""

    outcome: str
    detail: str


@event("steered")
class Steered(NamedTuple):
    """A cell from `preempt exec` has run. It counts once a checkpoint has it."""

    number: int  # Counted across attempts.
    step: int
    code: str


@event("unsteered")
class SteeringUndone(NamedTuple):
    """The attempt is about to end, so that the next goes on from before such a cell."""

    why: str


@event("silent")
class Silent(NamedTuple):
    """The job has gone on after doing nothing for so long, which is longer than ever before."""

    seconds: float


@event("warning")
class Warned(NamedTuple):
    """Something that the user should know, after which the job goes on."""

    text: str


@event("error")
class Errored(NamedTuple):
    """Why the attempt is about to fail."""

    message: str
    place: str | None = None  # The cell and line.
    line: str | None = None  # That line's code.


@event("exit")
class Exit(NamedTuple):
    """The attempt has ended, for one of the reasons in `exits`."""

    reason: str | None
    code: int | None


# In metrics.jsonl


@event("metrics")
class Metrics(NamedTuple):
    """One call of `preempt.log`."""

    number: int | None  # Of the call, counted across attempts.
    step: int | None
    values: dict[str, Any] | None


@event("scalars")
class ScalarSample(NamedTuple):
    """A sample of the numbers that a loop computes, such as `loss`."""

    step: int | None  # How many steps were done by then.
    values: dict[str, Any] | None
    logged_as: int | None = None  # The step of a `preempt.log` in the same iteration, if another.


@event("usage")
class Usage(NamedTuple):
    """A sample of the CPU, memory and GPU that the job's processes use."""

    values: dict[str, Any] | None


# In displays.jsonl. `number` counts these events across attempts.


@event("display")
class Displayed(NamedTuple):
    """A rich output, which replaces any with the same key. Its forms are by MIME type."""

    number: int
    key: int
    forms: dict[str, Any]


@event("clear")
class Cleared(NamedTuple):
    """The outputs with keys below this one are gone."""

    number: int
    below: int


# In trail.jsonl. The first after each checkpoint is in events.jsonl too.


@event("sample")
class StepSample(NamedTuple):
    """The numbers that stand for the job's values after a step."""

    step: int
    values: dict[str, Any]
    numbering: int = 0  # Two samples with the same `step` are of one step only if this is equal.


@event("turn")
class TurnSample(NamedTuple):
    """The numbers in a long call's frame, one turn of its loop after a checkpoint there."""

    stop: float  # The `time` in that checkpoint's details.
    values: dict[str, Any]


# In the journal of appends


@event("append")
class Append(NamedTuple):
    """A job with no file tracer is about to append to a file outside its working folder."""

    number: int
    path: str
    start: int
    bytes: int
    crc: int = 0  # Of those bytes.


@event("taken-back")
class AppendsUndone(NamedTuple):
    """A resume has dealt with the job's appends to this file from `start` on."""

    path: str
    start: int
