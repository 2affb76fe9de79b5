"""`[limits]`: the most that a job may ask for. Of all the files that set one, the strictest wins."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from ..formats.errors import PreemptError
from .options import OPTIONS
from .records import changed
from .spec import Spec
from .suggest import did_you_mean
from .units import format_duration, format_size
from .values import whole_number

_SHOWN: dict[str, Callable[[Any], str]] = {
    **dict.fromkeys(("gpus", "cpus", "nodes"), str),
    **dict.fromkeys(("mem", "disk"), format_size),
    **dict.fromkeys(("time", "max-time"), format_duration),
    "max-cost": "{:g}".format,
}


def _backends(value: Any) -> frozenset[str]:
    names = value if isinstance(value, list) else [value]
    if not names or not all(isinstance(name, str) for name in names):
        raise ValueError('write a list, such as ["slurm"]')
    return frozenset(name.strip() for name in names)


PARSERS: dict[str, Callable[[Any], Any]] = {
    **{option.name: option.parse for option in OPTIONS if option.name in _SHOWN},
    "gpus": whole_number(0),
    "active-jobs": whole_number(1),
    "backends": _backends,
}


@dataclass(frozen=True)
class Limits:
    """The limits of all config files: each a name, a value, and the file that sets it."""

    entries: list[tuple[str, Any, Path]] = field(default_factory=list)

    def tightened(self, table: Any, path: Path) -> Limits:
        """Return these limits together with those of another file's `[limits]` table."""
        if not isinstance(table, dict):
            raise PreemptError(f"In {path}, give the limits a heading of their own: [limits].")
        entries = list(self.entries)
        for key, value in table.items():
            name = key.replace("_", "-")
            if name not in PARSERS:
                hint = did_you_mean(name, PARSERS) or f" The limits are: {', '.join(PARSERS)}."
                raise PreemptError(f"`{key}` in {path} is not a limit.{hint}")
            try:
                entries.append((name, PARSERS[name](value), path))
            except ValueError as error:
                raise PreemptError(
                    f"Cannot read `{value}` for the limit `{key}` in {path}: {error}."
                ) from None
        return Limits(entries)

    def apply(self, spec: Spec) -> Spec:
        """Raise if a spec is above a limit. Returns it with limits as its missing maximums."""
        totals: dict[str, float] = {}
        for name, most, path in self.entries:
            if name == "backends" and spec.backend not in most:
                raise PreemptError(
                    f"{path} allows only these backends: {', '.join(sorted(most))}. Choose a "
                    "profile of theirs with --on."
                )
            if name not in _SHOWN:
                continue
            key = name.replace("-", "_")
            asked = spec.gpus and spec.gpus.count if name == "gpus" else getattr(spec, key)
            if asked and asked > most:
                shown = _SHOWN[name]
                raise PreemptError(
                    f"--{name} {shown(asked)} is above the limit of {shown(most)} that {path} "
                    "sets. Ask for less."
                )
            if not asked and (name == "max-time" or (name == "max-cost" and spec.has_a_price)):
                totals[key] = min(most, totals.get(key, most))
            if name == "mem" and (spec.max_mem or 0) > most:
                totals["max_mem"] = min(most, totals.get("max_mem", most))
        return changed(spec, **totals)

    def check_room(self, active: int, more: int) -> None:
        """Raise if `more` jobs beside the `active` ones would exceed the limit on active jobs."""
        for name, most, path in self.entries:
            if name == "active-jobs" and active >= most:
                raise PreemptError(
                    f"You have as many active jobs as {path} allows: {most}. Wait for one to end, "
                    "or cancel one."
                )
            if name == "active-jobs" and active + more > most:
                raise PreemptError(
                    f"{path} allows {most} active jobs, which leaves room for {most - active}, not "
                    f"for {more}. Sweep over fewer values."
                )
