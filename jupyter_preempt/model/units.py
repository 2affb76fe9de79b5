"""Sizes and durations as people type and read them. Bad input raises ValueError."""

from __future__ import annotations

import re

_NUMBER = r"(\d{1,15}(?:\.\d+)?|\.\d+)"
_SIZE = re.compile(rf"{_NUMBER}\s*([kmgt])i?b?", re.IGNORECASE | re.ASCII)
_SECONDS = {"d": 86400, "h": 3600, "m": 60, "s": 1}
_SPAN = rf"{_NUMBER}\s*(d(?:ays?)?|h(?:rs?|ours?)?|m(?:ins?|inutes?)?|s(?:ecs?|econds?)?)\s*"
_CLOCK = re.compile(r"(?:(\d{1,6})-)?(\d{1,6}):([0-5]\d):([0-5]\d)", re.ASCII)


def parse_size(text: str) -> int:
    """Parse a size into bytes. As in Slurm, `16G`, `16GB` and `16Gi` all mean 16 times 2**30."""
    found = _SIZE.fullmatch(text.strip())
    size = round(float(found[1]) * 1024 ** ("kmgt".index(found[2].lower()) + 1)) if found else 0
    if not size:
        raise ValueError("write a size above zero with its unit, such as 16G, 16GB, 16Gi or 512M")
    return size


def parse_duration(text: str) -> float:
    """Parse a time into seconds.

    `30:00` is refused: it is minutes to Slurm, hours to most people.
    """
    text = text.strip().lower()
    seconds = 0.0
    if clock := _CLOCK.fullmatch(text):
        seconds = sum(
            int(part or 0) * unit
            for part, unit in zip(clock.groups(), _SECONDS.values(), strict=True)
        )
    elif re.fullmatch(f"(?:{_SPAN})+", text, re.ASCII):
        seconds = sum(float(count) * _SECONDS[unit[0]] for count, unit in re.findall(_SPAN, text))
    if not seconds:
        raise ValueError(
            "write a time above zero with its unit, such as 2h, 90m, 1h30m or 02:00:00"
        )
    return seconds


def format_size(size: float) -> str:
    """Write bytes for people, as in "1.5 GB"."""
    for unit in ("B", "KB", "MB", "GB"):
        if size < 1024:
            return f"{size:.0f} {unit}" if unit == "B" or size >= 100 else f"{size:.1f} {unit}"
        size /= 1024
    return f"{size:.1f} TB"


def format_duration(seconds: float) -> str:
    """Write seconds in at most two units, as in "1h30m"."""
    parts: list[str] = []
    left = max(0, round(seconds))
    for unit, length in _SECONDS.items():
        count, left = divmod(left, length)
        if count or parts:
            parts.append(f"{count}{unit}" if count else "")
    return "".join(parts[:2]) or "0s"
