"""Where jobs run. Backends register in the entry-point group `jupyter_preempt.backends`."""

from __future__ import annotations

import functools
from importlib.metadata import entry_points

from ..formats.errors import PreemptError
from ..model.suggest import did_you_mean
from .base import Backend


@functools.cache
def backend_named(name: str) -> Backend:
    """The backend that is registered under this name."""
    registered = entry_points(group="jupyter_preempt.backends")
    if name not in registered.names:
        raise PreemptError(
            f"There is no backend `{name}`.{did_you_mean(name, registered.names)} This release "
            f"has: {', '.join(sorted(registered.names))}."
        )
    try:
        backend: Backend = registered[name].load()()
    except (ImportError, AttributeError, TypeError) as error:
        raise PreemptError(
            f"The backend `{name}` cannot be loaded from `{registered[name].value}`: {error}. "
            "Fix its entry point, or install its package again."
        ) from None
    return backend
