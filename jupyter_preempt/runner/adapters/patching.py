"""Puts an adapter's function around a library's."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any


def wrap(owner: Any, name: str, around: Callable[..., Any], only: Any = None) -> None:
    """Replace `owner.name` by a function that calls `around(real, *args, **keywords)`.

    With `only`, just the calls on that instance are diverted, and `real` is its bound method.
    """
    real = getattr(owner, name)

    @functools.wraps(real)
    def call(*args: Any, **keywords: Any) -> Any:
        if only is None:
            return around(real, *args, **keywords)
        if args[0] is not only:
            return real(*args, **keywords)
        return around(functools.partial(real, only), *args[1:], **keywords)

    setattr(owner, name, call)


@contextlib.contextmanager
def replaced(owner: Any, name: str, around: Callable[..., Any], only: Any = None) -> Iterator[None]:
    """`wrap`, for the length of a block. It patches the class, so that no checkpoint sees it."""
    own = vars(owner).get(name)
    wrap(owner, name, around, only)
    try:
        yield
    finally:
        if own is None:
            delattr(owner, name)
        else:
            setattr(owner, name, own)
