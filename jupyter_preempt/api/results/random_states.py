"""Decides which of a pulled job's random states the kernel goes on from.

Had the cell run in the kernel, it would have advanced the generators. If they stayed as they are, the
next training would have the job's shuffles and dropout masks again.
"""

from __future__ import annotations

from typing import Any

from ...formats.bundle import Bundle
from ...runner.state import rng
from ...runner.state.fingerprint import fingerprint
from ...runner.state.packing import Packing


def states_to_go_on_from(final: Any, bundle: Bundle) -> dict[str, Any]:
    """The job's final states of the generators that the kernel has not used since the submit."""
    if type(final) is not dict or not final:
        return {}
    at_the_submit, now = bundle.manifest().random, rng.capture()
    unused = {n for n in now if fingerprint(now[n], Packing({})) == at_the_submit.get(n)}
    if "torch" in unused and "cuda" not in now:
        unused.add("cuda")
    return {name: final[name] for name in unused & final.keys() if _fits(name, final[name], now)}


def _fits(name: str, state: Any, now: dict[str, Any]) -> bool:
    """Whether a generator accepts a state, which may be of another version or from a stranger."""
    if name == "cuda":
        return type(state) is list and set(map(type, state)) == {bytes}
    if name == "numba":  # Its states are written into memory unchecked.
        return False
    try:
        rng.restore({name: state})
    except Exception:  # Each library has errors of its own.
        return False
    finally:
        rng.restore({name: now[name]})
    return True
