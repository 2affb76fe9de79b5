"""When the next checkpoint is due."""

from __future__ import annotations

import math

LONGEST = 30 * 60.0
SHORTEST = 1.0
_ASSUMED_CALM = 3600.0  # Stands in for the time between evictions until some have been seen.


def interval(cost: float, age: float, ran: float, evictions: int) -> float:
    """Seconds to the next checkpoint.

    `cost` is what the last one took, `age` how long this attempt has run, and `ran` how long all
    attempts have. Young and Daly's optimum is the root of twice the cost times the mean time between
    evictions. A young attempt saves sooner, so that a job advances even if every attempt is short.
    """
    calm = (ran + _ASSUMED_CALM / (evictions + 1)) / (evictions + 1)
    optimum = math.sqrt(2 * cost * calm)
    return min(max(min(optimum, max(age, 10 * cost)), SHORTEST), LONGEST)
