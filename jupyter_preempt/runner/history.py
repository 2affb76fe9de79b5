"""What a run's earlier attempts add up to."""

from __future__ import annotations

from .disk.events import read_events
from .formats import EVICTED, KILLED, RunLayout


def earlier_attempts(layout: RunLayout, before: int) -> tuple[float, int]:
    """Their running time in seconds, and how many of them were evicted."""
    seconds, evictions = 0.0, 0
    for number in range(1, before):
        events = read_events(layout.events(number))[0]
        if events:
            seconds += events[-1]["time"] - events[0]["time"]
            evictions += events[-1].get("reason", KILLED) in (EVICTED, KILLED)
    return seconds, evictions
