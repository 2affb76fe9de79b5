"""How commands print."""

from __future__ import annotations

import json
from collections.abc import Iterable, Sequence
from typing import Any

from ..api.status.status_text import plain_text, tell


def say(text: str = "", end: str = "\n") -> None:
    """Print text without its control codes."""
    print(plain_text(text), end=end, flush=True)


def note(texts: Iterable[str]) -> None:
    """Print each text as a note on standard error."""
    for text in texts:
        tell(text)


def say_json(content: Any) -> None:
    print(json.dumps(content, indent=2), flush=True)


def table(heading: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    """Lay rows out in aligned columns under a heading."""
    lines = [heading, *rows]
    widths = [max(len(line[column]) for line in lines) for column in range(len(heading))]
    return "\n".join("  ".join(map(str.ljust, line, widths)).rstrip() for line in lines)
