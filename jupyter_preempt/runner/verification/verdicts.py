"""Decides what a difference in a repeated step means. These are pure functions.

The first run of the steps is compared with a resume. A difference alone proves nothing, since the
steps may not be deterministic. It is proven to be lost state when a second resume from the same
checkpoint gives what the first resume gave, and nothing from outside the job can explain it.
"""

from __future__ import annotations

import math
import re
from collections.abc import Callable, Mapping
from typing import NamedTuple

from ...formats.events import ResumeChecked
from ...formats.resume_outcomes import DIFFERS, LOST, NOISE, UNSTEADY, UNVERIFIED, VERIFIED
from .glimpses import Number

Samples = Mapping[int, Mapping[str, Number]]  # By step, then by label.

NO_NUMBERS = ResumeChecked(UNVERIFIED, "its repeated steps have no numbers to compare")
_LAST_BITS = 1e-5
_FAR_BEYOND_NOISE = 100
_BEYOND_ANY_KERNEL = 0.05  # Two GPU kernels for the same work, in half precision, are closer.
_LIKELY = re.compile(r"loss|reward|acc|score|total", re.IGNORECASE)


class Difference(NamedTuple):
    """A value that differs between two runs of a step."""

    step: int
    label: str
    first: Number
    again: Number

    @property
    def size(self) -> float:
        """The difference as a share of the values. It is 1 for what is not a float."""
        if type(self.first) is not float or not math.isfinite(self.first - self.again):
            return 1.0
        return abs(self.first - self.again) / max(abs(self.first), abs(self.again))

    def __str__(self) -> str:
        wrapper, _, inside = self.label.removesuffix(")").partition("(")
        if wrapper in ("checksum", "state") and inside:
            what = {"checksum": "the content of", "state": "the random state of"}[wrapper]
            return f"at step {self.step}, {what} `{inside}` is not what it was"
        name = inside if wrapper == "logged" else self.label
        digits = 6 if self.size > _LAST_BITS else 17
        first, again = (f"{n:.{digits}g}" if type(n) is float else n for n in self[2:])
        return f"at step {self.step}, `{name}` is {again} and was {first}"


class Circumstances(NamedTuple):
    """What else is known about the job, beside the values of its steps."""

    is_a_timing: Callable[[str], bool]
    is_doubtful: Callable[[str], bool]
    is_noisy: bool = False  # It computes on a GPU, with kernels that need not be deterministic.
    excuse: str = ""  # Why the steps may differ by right. Completes "which may be because ...".


def differences(first: Samples, again: Samples) -> list[Difference]:
    """All that differs where both have a value: the earliest first, and then the most telling."""
    found = [
        Difference(step, label, first[step][label], value)
        for step in sorted(first.keys() & again.keys())
        for label, value in again[step].items()
        if label in first[step] and not _equal(first[step][label], value)
    ]
    return sorted(found, key=lambda d: (d.step, "(" in d.label[7:], not _LIKELY.search(d.label)))


def _equal(one: Number, other: Number) -> bool:
    return one == other or (one != one and other != other)


def judge(
    resumed_at: int, first: Samples, again: Samples, witness: Samples, known: Circumstances
) -> ResumeChecked:
    """The verdict on a resume. `witness` is from another resume of the checkpoint, if any."""
    found = differences(first, again)
    real = [difference for difference in found if not known.is_a_timing(difference.label)]
    if not real:
        return _without_a_difference(resumed_at, first, again, found)
    earliest = real[0]
    if earliest.step not in witness:
        return _unexplained(earliest, known.excuse)
    unsteady = [d for d in differences(witness, again) if not known.is_a_timing(d.label)]
    if known.is_noisy:
        return _on_a_gpu(real, unsteady, known)
    if unsteady:
        return ResumeChecked(
            UNSTEADY,
            f"{earliest}. Two resumes differ from each other too, so the job is not deterministic: "
            "look for an unseeded generator, the clock or threads",
        )
    if max(difference.size for difference in real) < _LAST_BITS / 1000:
        return _unexplained(earliest, "a library rounds differently in another process")
    return _lost_unless_excused(earliest, real, known)


def _without_a_difference(
    resumed_at: int, first: Samples, again: Samples, timings: list[Difference]
) -> ResumeChecked:
    steps = first.keys() & again.keys()
    count = max(steps) - resumed_at
    agree = "1 repeated step agrees" if count == 1 else f"{count:,} repeated steps agree"
    compared = {label for step in steps for label in first[step].keys() & again[step].keys()}
    if not compared:
        return NO_NUMBERS
    if not timings:
        return ResumeChecked(VERIFIED, agree)
    labels = list(dict.fromkeys(difference.label for difference in timings))
    listed = ", ".join(f"`{_bare(label)}`" for label in labels[:3])
    results = {
        label
        for step in steps
        for label, value in again[step].items()
        if type(value) is float or label.startswith("state(")
    }
    if (results & compared) - set(labels):
        return ResumeChecked(VERIFIED, f"{agree}, apart from timings such as {listed}")
    return ResumeChecked(UNVERIFIED, f"its steps give only timings, such as {listed}")


def _bare(label: str) -> str:
    return label[7:-1] if label.startswith("logged(") else label


def _unexplained(difference: Difference, excuse: str) -> ResumeChecked:
    if excuse:
        return ResumeChecked(DIFFERS, f"{difference}, which may be because {excuse}")
    return ResumeChecked(
        DIFFERS, f"{difference}. Either the job is not deterministic, or some state was lost"
    )


def _lost_unless_excused(
    shown: Difference, real: list[Difference], known: Circumstances
) -> ResumeChecked:
    doubtful = next((d.label for d in real if known.is_doubtful(d.label)), None)
    if known.excuse or doubtful:
        excuse = known.excuse or f"`{_bare(doubtful or '')}` comes from outside the job"
        return _unexplained(shown, excuse)
    return ResumeChecked(
        LOST,
        f"{shown}. Two resumes agree with each other, so the checkpoint lacks some state, such as "
        "what a library keeps for itself",
    )


def _on_a_gpu(
    real: list[Difference], unsteady: list[Difference], known: Circumstances
) -> ResumeChecked:
    """Noise sets the two resumes as far apart as either is from the first run. Lost state does not."""
    earliest = [difference for difference in real if difference.step == real[0].step]
    noise = {(d.step, d.label): d.size for d in unsteady}
    beyond = [
        d
        for d in earliest
        if d.size > max(_LAST_BITS, _FAR_BEYOND_NOISE * noise.get((d.step, d.label), 0))
        and (type(d.first) is float or d.label.startswith("state("))
    ]
    if any(label.startswith("state(") for _, label in noise):
        return ResumeChecked(UNSTEADY, f"{real[0]}. It draws other random numbers in each run")
    if not beyond:
        return ResumeChecked(
            NOISE,
            f"{real[0]}, which is within the GPU's noise from run to run. "
            "torch.use_deterministic_algorithms(True) takes that away",
        )
    if largest := next((d for d in beyond if d.size > _BEYOND_ANY_KERNEL), None):
        return _lost_unless_excused(largest, real, known)
    return _unexplained(beyond[0], known.excuse or "the GPU has chosen other kernels")
