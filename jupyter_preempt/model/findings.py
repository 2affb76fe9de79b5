"""One explanation of a job's state, as `preempt why` shows it."""

from __future__ import annotations

from .spec import Stored


class Finding(Stored):
    """A cause, the evidence for it, and what the user can do."""

    summary: str
    evidence: list[str] = []
    fix: str = ""
    past: bool = False  # It explains an earlier eviction, and holds nothing up now.
