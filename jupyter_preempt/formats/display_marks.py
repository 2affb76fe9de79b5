"""Marks in a job's log that say where its rich outputs stand among its text.

They are control sequences that terminals pass over, and that every reader of a log takes out.
"""

from __future__ import annotations

import re

CLEAR = "\x1b]preempt;clear\x07"
_END = "\x1b]preempt;end\x07"
# A clear, or the text that stands for an output. The key is missing if that is an update.
MARKED = re.compile(
    r"\x1b\]preempt;(?:clear\x07|show(?P<key>\d{0,12})\x07(?P<text>.*?)\x1b\]preempt;end\x07)",
    re.DOTALL,
)


def standing_for(key: int | None, text: str) -> str:
    """Text for the log, which a front end that can do so replaces with the output of this key."""
    return f"\x1b]preempt;show{'' if key is None else key}\x07{text}{_END}\n"
