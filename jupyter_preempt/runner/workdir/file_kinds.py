"""What a file's name says about how a trainer uses it."""

from __future__ import annotations

import re

LOOKS_LIKE_A_CHECKPOINT = re.compile(
    r".*(check_?point|ckpt).*|.*\.(pt|pth|safetensors|keras|h5|zip|msgpack|joblib|pkl|npz|bin)",
    re.I,
)
PASSING = re.compile(r"(^|/)(\.cache|__pycache__)/|\.(te?mp|part|lock)$")
A_LOG = re.compile(r"\.(log|out|err|txt|csv|tsv|jsonl)$|tfevents")
ONLY_A_LOG = re.compile(r"\.(log|out|err)$|tfevents")  # No program takes half of one for a result.
# A trainer writes such a folder file by file, and can only go on from a whole one.
_ONE_SAVE = re.compile(
    r"(.*?/)??([^/]*(checkpoint|ckpt|step|epoch|iter|snapshot|model)[^/]*\d[^/]*|\d{1,9})(?=/)",
    re.IGNORECASE,
)


def item_of(name: str) -> str:
    """The folder of one save that a file is in, or else the file itself."""
    folder = _ONE_SAVE.match(name)
    return folder[0] if folder else name
