"""Parses `--data SOURCE[:PATH]`."""

from __future__ import annotations

import os
import re
from dataclasses import dataclass
from urllib.parse import urlsplit


def is_url(text: str) -> bool:
    """Whether this is an HTTP or HTTPS address."""
    return text.lower().startswith(("http://", "https://"))


def is_bucket(text: str) -> bool:
    """Whether this is an address in object storage, such as s3://bucket/key."""
    return bool(re.match(r"\w+://", text)) and not is_url(text)


@dataclass(frozen=True)
class Source:
    """A large input: the path or address that it comes from, and where the job finds it."""

    origin: str
    place: str  # Where the job finds it, from its working directory.

    @classmethod
    def parse(cls, text: str) -> Source:
        """Parse SOURCE[:PATH]. Raises ValueError with what to write instead."""
        scheme, rest = re.fullmatch(r"(\w+://[^/]*)?(.*)", text).groups("")  # type: ignore[union-attr]
        if "@" in scheme:
            raise ValueError("a password in an address would be stored. Download the file first")
        origin, colon, place = rest.rpartition(":")
        if not colon or os.path.exists(text):
            origin, place = rest, ""
        if not place:
            place = os.path.normpath(
                urlsplit(scheme + origin).path
                if is_url(scheme)
                else (scheme and f"/{scheme}{origin}") or origin
            )
            place = place if _is_inside(place) else os.path.basename(place)
        if not (scheme + origin and _is_inside(place)):
            raise ValueError(
                "write SOURCE:PATH, where PATH is inside the job's folder, as in /x/y:data"
            )
        return cls(scheme + origin, os.path.normpath(place))

    def absolute(self) -> str:
        """Write it as SOURCE:PATH again, in a form that holds in any working directory."""
        is_here = not is_url(self.origin) and os.path.exists(self.origin)
        return f"{os.path.abspath(self.origin) if is_here else self.origin}:{self.place}"


def _is_inside(path: str) -> bool:
    return os.path.normpath(path).split("/")[0] not in ("", ".", "..", "~")
