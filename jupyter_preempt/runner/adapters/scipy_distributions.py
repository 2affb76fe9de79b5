"""Saves SciPy's distributions, such as `loguniform(1e-4, 1)`, by their names and arguments.

Their own pickles hold a text that is run as code, so `pull` would refuse them from a rented machine.
"""

from __future__ import annotations

from typing import Any

from scipy import stats

from ..state.packing import Packer
from ..state.registry import reduces, stored

_ATTRIBUTES = {"args", "kwds", "dist", "a", "b"}


def _named(name: str) -> Any:
    found = getattr(stats, name, None)
    return found if isinstance(found, (stats.rv_continuous, stats.rv_discrete)) else None


def _settings(family: Any) -> str:
    return repr((type(family), {**family._updated_ctor_param(), "seed": None}))


@reduces(stats.distributions.rv_frozen)
def _distribution(packer: Packer, frozen: Any) -> Any:
    family = _named(str(frozen.dist.name))
    is_plain = vars(frozen).keys() == _ATTRIBUTES and type(frozen).__module__.startswith("scipy.")
    if not (is_plain and family and _settings(family) == _settings(frozen.dist)):
        return None
    return _again, (family.name, frozen.args, frozen.kwds, frozen.random_state)


@stored("scipy.distribution")
def _again(name: str, args: tuple[Any, ...], keywords: dict[str, Any], generator: Any) -> Any:
    frozen = _named(name)(*args, **keywords)
    frozen.random_state = generator
    return frozen
