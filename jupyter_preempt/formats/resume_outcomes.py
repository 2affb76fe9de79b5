"""What the check of a resume can find. The values are stored in events."""

from __future__ import annotations

VERIFIED = "verified"
UNVERIFIED = "unverified"  # There is nothing to go by.
UNSTEADY = "unsteady"  # The steps differ in every run.
NOISE = "noise"  # They differ as much as a GPU makes them.
DIFFERS = "differs"  # They differ, and the cause is not known.
LOST = "lost"  # The checkpoint is proven to lack some state.


def gravity(outcome: str) -> int:
    """How much doubt an outcome casts on the job's result, from 0."""
    order = [VERIFIED, UNVERIFIED, NOISE, UNSTEADY, DIFFERS, LOST]
    return order.index(outcome if outcome in order else UNVERIFIED)


def in_words(outcome: str, detail: str) -> str:
    """Such as "resume verified: 37 repeated steps agree"."""
    start = {VERIFIED: "resume verified", LOST: "resume lost state"}.get(outcome)
    return f"{start or 'resume not verified'}: {detail}"
