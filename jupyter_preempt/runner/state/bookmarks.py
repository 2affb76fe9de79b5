"""Places in a sequence of items from which a resume can go on, without making the items before.

A position may lack state that nobody knows of. So a bookmark also has the digests of the items that
came next. A resume makes those again, and if one differs, it goes back to the sequence's start.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from types import CodeType
from typing import Any, NamedTuple

from .fingerprint import Fingerprint
from .packing import Packing
from .registry import stored

CHECKED = 4  # The items after a bookmark that are compared.


class Seeker(NamedTuple):
    """How one of a library's generators can start in the middle."""

    # Given the generator and the number of items that it has given: its position, or None.
    position: Callable[[Any, int], Any]
    # Given the call that makes the generator, and a position: a generator that starts there.
    start: Callable[[Any, Any], Iterator[Any]]
    # Given the call and its running generator: a function that ties the source to that again, after
    # the source's attributes have been replaced by saved ones.
    tie: Callable[[Any, Any], Callable[[], object]] = lambda call, generator: lambda: None


SEEKERS: dict[CodeType | None, Seeker] = {}


def seeker_of(iterator: Any) -> Seeker | None:
    """How this iterator can skip, if an adapter knows."""
    return SEEKERS.get(getattr(iterator, "gi_code", None))


def digest_of(value: Any) -> str | None:
    """A digest of all that an item holds. None if a part of it cannot be seen."""
    try:
        found = Fingerprint(value, Packing({}))
    except Exception:  # An item can be anything.
        return None
    return None if found.partial else found.digest


@stored("bookmark.bookmark")
class Bookmark:
    """The position before the item of this number, and the digests of the items from there on."""

    def __init__(self, number: int, position: Any) -> None:
        self.number, self.position = number, position
        self.digests: list[str] = []

    def checks(self, number: int) -> bool:
        """Whether the item of this number is one of those that are compared."""
        return self.number <= number < self.number + CHECKED

    def fits(self, number: int, digest: str | None) -> bool:
        """Whether one of those has the digest that it had."""
        return digest == self.digests[number - self.number]


@stored("bookmark.bookmarks")
class Bookmarks:
    """The last bookmark that has all its digests, and the next, which is still getting them."""

    def __init__(self) -> None:
        self.last: Bookmark | None = None
        self.next: Bookmark | None = None

    def add(self, digest: str | None) -> None:
        """Give the next bookmark an item's digest. Without one, that bookmark is dropped."""
        if self.next and digest:
            self.next.digests.append(digest)
            if len(self.next.digests) < CHECKED:
                return
            self.last = self.next
        self.next = None
