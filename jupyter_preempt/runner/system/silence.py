"""Notices a resumed job that does nothing at all: no step, output, CPU, GPU or I/O."""

from __future__ import annotations

from collections.abc import Iterable
from typing import NamedTuple

from . import proc

LONGEST = 600.0  # Seconds, unless --max-idle says otherwise.
_TIMES_KNOWN = 3
# The runner's own threads, and those of libraries, wake up now and then in any process.
_IDLE_CPU = 0.03  # Of one core.
_IDLE_BYTES = 2048  # A second.
_IDLE_GPU = 5  # Percent.
_WINDOW = 3.0  # Seconds over which the use of CPU and I/O is averaged.


class Activity(NamedTuple):
    """Counters that grow while a job does something."""

    step: int
    output: int  # Bytes.
    cpu: float  # Seconds.
    transferred: int  # Bytes.

    @classmethod
    def of(cls, step: int, output: int, processes: Iterable[int]) -> Activity:
        """Read the counters of these processes."""
        stats = list(filter(None, map(proc.stat, processes)))
        cpu = sum(stat.cpu_seconds for stat in stats)
        return cls(step, output, cpu, sum(proc.bytes_transferred(stat.pid) for stat in stats))


class Silence:
    """Measures for how long a job has done nothing. Times are seconds since the attempt began."""

    def __init__(self, limit: float | None, longest_known: float) -> None:
        """`longest_known` is the longest silence that the job has come out of in any attempt."""
        self._limit = limit
        self.longest_known = longest_known
        self._since = 0.0
        self._last: tuple[float, Activity] | None = None
        self.seconds = 0.0

    def look(self, now: float, activity: Activity, gpu_load: float) -> None:
        """Take a reading. Call about once a second."""
        then, before = self._last = self._last or (now, activity)
        is_active = activity[:2] != before[:2] or gpu_load >= _IDLE_GPU
        if not is_active and now - then < _WINDOW:
            return
        is_active |= abs(activity.cpu - before.cpu) > _IDLE_CPU * (now - then)
        is_active |= abs(activity.transferred - before.transferred) > _IDLE_BYTES * (now - then)
        if is_active:
            self.longest_known = max(self.longest_known, self.seconds)
            self._since = now
        self._last = now, activity
        self.seconds = now - self._since

    @property
    def is_too_long(self) -> bool:
        """Whether the job is to be taken for hung."""
        return self.seconds > (self._limit or max(LONGEST, _TIMES_KNOWN * self.longest_known))
