"""What a job's code may call. All of it is optional, and harmless outside a job."""

from __future__ import annotations

import os
from collections.abc import Iterable
from pathlib import Path
from typing import Any, TypeVar

from ...formats.run_variables import ATTEMPT

T = TypeVar("T")


def _attempt() -> Any:
    if ATTEMPT not in os.environ:
        return None
    from ..checkpointing import attempt

    return attempt.current()


def _check_keywords(function: str, keywords: dict[str, Any]) -> None:
    for name in keywords:
        if name.startswith("_"):
            raise TypeError(
                f"preempt.{function}() has no option `{name}`. Keywords that begin with an "
                "underscore are reserved for options: choose another name."
            )


def loop(iterable: Iterable[T], /, **state: Any) -> Iterable[T]:
    """Iterate, taking checkpoints of `state` between items; on resume, go on from the last one.

    For scripts and modules. The loops of a submitted cell are tracked without it. Each value of
    `state` is updated in place, so it must be an object with `state_dict` and `load_state_dict`, a
    list, dict, set, array, tensor or random generator, or an instance with attributes.
    """
    _check_keywords("loop", state)
    from ..resume import explicit_loop

    explicit_loop.check(state)
    attempt = _attempt()
    return explicit_loop.loop(attempt, iterable, state) if attempt else iterable


def pass_through_tracked_loops() -> None:
    """Make `loop` give its iterable as it is in rewritten code, whose loops are tracked already."""
    from ..flow.iterators import STAND_INS

    STAND_INS[id(loop)] = lambda iterable, /, **state: iterable


def log(**metrics: Any) -> None:
    """Record numbers or text at the current step, for `Job.metrics()`."""
    _check_keywords("log", metrics)
    if attempt := _attempt():
        attempt.log(metrics)


def checkpoint() -> None:
    """Take a checkpoint when the current iteration ends."""
    if attempt := _attempt():
        attempt.request_checkpoint()


def artifacts_dir() -> Path:
    """A folder for files that `pull` is to download. Outside a job it is `./artifacts`."""
    folder = Path(os.environ["ARTIFACTS_DIR"] if ATTEMPT in os.environ else "artifacts")
    folder.mkdir(exist_ok=True)
    return folder
