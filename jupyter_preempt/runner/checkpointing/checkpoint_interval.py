"""Works out how long to wait between checkpoints, from their cost and the rate of evictions."""

from __future__ import annotations

import math

LONGEST = 30 * 60.0
SHORTEST = 1.0
_ASSUMED_CALM = 3600.0  # Stands in for the time between evictions until some have been seen.
_CHEAP = 0.005  # A share of the job's time that is worth spending against a worse guess.


def cost_of(stall: float, write: float, load: float) -> float:
    """The seconds that a checkpoint costs a training which keeps `load` of the cores busy.

    The write goes on in the background, and slows the training only so far as they compete for
    cores.
    """
    return stall + write * min(max(load, 0.1), 1) / 2


def interval(cost: float, write: float, age: float, ran: float, evictions: int) -> float:
    """Seconds to the next checkpoint.

    The last one cost `cost` and took `write` in all. This attempt has run for `age`, and all of them
    for `ran`. Young and Daly's optimum is the root of twice the cost times the mean time between
    evictions. A young attempt saves sooner, so that a job advances even if every attempt is short.
    """
    assumed = min(_ASSUMED_CALM, cost / (2 * _CHEAP**2))
    calm = (ran + assumed / (evictions + 1)) / (evictions + 1)
    # A disk that others share is left alone nine tenths of the time, unless that loses too much.
    spare = min(10 * write, math.sqrt(write * calm))
    optimum = max(math.sqrt(2 * cost * calm), spare)
    return min(max(min(optimum, max(age, 10 * cost, 5 * write)), SHORTEST), LONGEST)
