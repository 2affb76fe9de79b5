"""What a checkpoint's manifest says beside its packs and files.

The details are stored as JSON, so their keys never change. Which of them are present depends on what
took the checkpoint: a cell, a library's loop, `preempt.loop`, `--watch`, or the end of the job.
"""

from __future__ import annotations

from typing import Any, Final, Optional, TypedDict

INSIDE: Final = "training"
ONLY_A_BASE: Final = "only a base"
EXPLICIT_LOOP: Final = "by hand"
HARDWARE: Final = "hardware"
LANDMARK: Final = "landmark"  # Also the key of the landmark's pack.
GRAPHS: Final = "CUDA graphs"
WATCHED: Final = "watched"
LIBRARY_FILES: Final = "own checkpoints"
FROM_THE_START: Final = "from the start"
OUTSIDE: Final = "outside"
MADE_BY_SET_UP: Final = "made by set-up"
RUN_FOLDERS: Final = "run folders"
SET_UP: Final = "set-up"
DIGESTS: Final = "digests"
STOP: Final = "stop"


class FrameDetails(TypedDict, total=False):
    """The code around one frame's position, for `--from` to compare an edited cell with."""

    scope: str  # The function's path. Empty for the cell itself.
    at: str  # The key of the resume point.
    place: str  # The same for the user, such as "cell 7, line 2".
    inside: list[str]  # The keys of the loops and `with` blocks around it.
    done: list[Any]  # For each statement that has run: its digest, and whether it may be removed.
    bound: list[str]  # The names that those statements bind.
    conditions: list[int]  # The digests of the `if` tests that led here.
    loops: dict[str, list[Any]]  # By open loop: digests of its iterable, and of what must stay.
    arguments: dict[str, int]  # At a call: the digests of the callee and of each argument.
    library: bool  # Whether that call is a library's, and is under way.


class LandmarkDetails(TypedDict):
    """Where the job's set-up ends. A resume on other hardware runs the code again up to there."""

    at: list[list[str]]  # For each frame: its function's path, and the key of its resume point.
    # By open loop: its length, and its range as text. By open generator: see `open_generators`.
    loops: dict[str, list[Any]]
    trains: bool  # Whether training has begun there, so that the landmark moves no more.


HardwareDetails = TypedDict(
    "HardwareDetails",
    {
        "gpus": int,  # How many the process could see.
        "used": list[int],  # The indexes of those on which it held memory.
        "ranks": int,  # The job's processes, on all nodes.
        "ranks per node": int,
    },
)


class BaseDetails(TypedDict):
    """The ordinary checkpoint that one from inside a library's loop builds on."""

    step: int
    files: dict[str, dict[str, Any]]  # The working folder as it was then.


LibraryLoopDetails = TypedDict(
    "LibraryLoopDetails",
    {
        "library": str,  # Such as "Trainer" or "Keras".
        "number": int,  # Which of the job's library loops it is, from 1.
        "place": Any,  # What the adapter gave to `Training.step`.
        "first step": int,  # The job's step when the loop began.
        "model": Optional[list[str]],  # The variable, and perhaps its attribute, with the model.
        "total": Optional[int],  # The loop's length in steps, if known.
        "schedules": list[list[int]],  # The whole numbers in each learning-rate scheduler.
        "scales": list[float],  # Of the GradScalers that are in use.
        "is sharded": bool,  # Whether FSDP 1 or DeepSpeed holds the model.
        "base": Optional[BaseDetails],  # None if a resume gets here from the job's start.
    },
)


class OutsideDetails(TypedDict):
    """The files that a process of the job has written outside its working folder."""

    mark: list[int]  # The attempt and the mark in the undo journal, to which a resume rolls back.
    host: str
    files: dict[str, list[int]]  # By path: its size, its time, and 1 if it was only appended to.


class SetUpDetails(TypedDict):
    """The code that runs again before a resume comes to its loop."""

    ended: int  # When it first did, in nanoseconds since the epoch.
    light: bool  # It wrote so little in the working folder that it can do all of that again.


DigestDetails = TypedDict(
    "DigestDetails",
    {
        "variables": dict[str, str],  # The digest of each one as it was saved.
        "carried": dict[str, list[str]],  # By type with a pickle of its own: what counts of it.
        "at rest": bool,  # No other thread was running that could have changed a variable.
    },
)


class StopDetails(TypedDict):
    """A checkpoint from inside a long call, which holds that call's frames with their bytecode."""

    python: str  # The magic number of that bytecode.
    version: str  # The same for the user, such as "3.12.4".
    time: float  # When it was taken, in seconds since the epoch. The step does not tell it from others.
    is_in_a_call: bool  # False if it was taken as the call's statement had ended.
    # By path: a digest of each of the user's that runs there, unrewritten.
    functions: dict[str, int]


DisplayDetails = TypedDict(
    "DisplayDetails",
    {
        "events": int,  # How many had been written to `displays.jsonl`.
        "next key": int,
        "cleared below": int,
        "named": dict[str, int],  # The keys of outputs with an id of the user's.
    },
)


class RankDetails(TypedDict):
    """The part of a checkpoint that a rank other than 0 has saved."""

    step: int
    details: Details


Details = TypedDict(
    "Details",
    {
        # In each checkpoint that the job's own process takes on the way:
        "logged": int,  # How many rows of metrics had been logged.
        "steered": int,  # How many cells from `preempt exec` had run.
        "displayed": DisplayDetails,  # Only in a cell's, and only if it has shown something.
        "appended": list[int],  # The attempt, and its count of appends that no tracer has seen.
        "outside": OutsideDetails,
        "machine": dict[str, Any],  # The processor and library versions. Also in the final one.
        "origin": str,  # The folder on the client that the working folder mirrors.
        "digests": DigestDetails,  # Only where there was time for them.
        "numbering": int,  # Changes when steps are taken back: see `StepSample`.
        "ranks": list[RankDetails],  # Those of ranks 1 and up.
        # In a cell's:
        "frames": list[FrameDetails],  # The cell, then each function that is under way.
        "reach": list[Any],  # `Reach.known`: what decided where the resume points are.
        "variables": list[str],  # The names of the job's variables.
        "longest loop": int,  # The steps of the longest main loop that has ended, or -1.
        "trainings": int,  # How many library loops have begun.
        "helpers": list[str],  # The functions whose loops have been found to be no steps.
        "hardware": HardwareDetails,  # Only if the job uses torch.
        "landmark": LandmarkDetails,  # Only if the job uses torch.
        "CUDA graphs": int,  # How many the set-up has to capture, if the state holds any.
        "training": LibraryLoopDetails,  # Only if it was taken inside a library's loop.
        "stop": StopDetails,  # Only if it was taken inside any other long call.
        "only a base": bool,  # It is there to be built on, and no attempt resumes from it.
        "own checkpoints": list[str],  # Files and folders that a library saved, oldest first.
        "from the start": bool,  # It has nothing but those, so the cell starts again.
        # In one of `preempt.loop`:
        "by hand": str,  # The key of the pack of the loop that was under way.
        # In that, and in one from inside a library's loop:
        "made by set-up": list[str],  # Paths, which are relative if in the working folder.
        "run folders": dict[str, list[str]],  # Some of those, each with the like-named before it.
        "set-up": SetUpDetails,
        # In one of `--watch`:
        "watched": list[str],  # Each file or folder that matched, oldest first.
        # In the final one:
        "groups": dict[str, list[str]],  # By pack: the variables in it.
        "needs": dict[str, list[str]],  # By pack: the variables that its functions read.
        "changed": list[str],  # The variables that differ from the kernel's.
        "incomplete": dict[str, str],  # By variable: why it could not be saved whole.
        "numbers": dict[str, float],  # The final values that jobs are compared by.
    },
    total=False,
)


def stop_time(details: Details) -> float | None:
    """When a checkpoint was taken, if that was inside a long call."""
    return details[STOP]["time"] if STOP in details and INSIDE not in details else None
