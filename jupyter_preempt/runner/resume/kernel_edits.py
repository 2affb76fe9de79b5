"""`--from`: brings the values that were edited in the kernel into the state of the earlier job."""

from __future__ import annotations

import contextlib
import sys
from collections.abc import Callable, Iterable, Sequence
from typing import Any

from ..devices import parts, references
from ..state.definitions import is_constant

# A variable, the steps from it to a setting, the value that the earlier job began with, and the new.
Edit = tuple[str, Sequence[Sequence[Any]], Any, Any]

_RATES = ("lr", "initial_lr", "base_lrs", "_last_lr", "max_lr", "min_lr")


def replace_everywhere(roots: Iterable[Any], old: Any, new: Any) -> None:
    """Make all that holds `old` hold `new`, as a data set does its array."""
    references.replace_within(roots, lambda step, part: new if part is old else part)


def copy_into(old: Any, new: Any) -> bool:
    """Give an array or tensor the content of another, so that its views have it too, if that fits."""
    is_alike = type(old) is type(new) and all(
        hasattr(old, name) and getattr(old, name) == getattr(new, name)
        for name in ("shape", "dtype")
    )
    if is_alike and hasattr(old, "copy_"):
        old.data.copy_(new.data)
        return True
    if is_alike and type(old).__name__ == "ndarray" and old.flags.writeable:
        old[...] = new
        return True
    return False


def apply(edits: Iterable[Edit], saved: dict[str, Any], warn: Callable[[str], object]) -> None:
    """Set each edited setting, unless the earlier job has changed it. Then a rate is scaled."""
    done = set()
    for name, path, old, new in edits:
        with contextlib.suppress(KeyError):  # The earlier job has replaced what held it.
            holder = saved[name]
            *steps, last = [tuple(step) for step in path]
            for step in steps:
                holder = parts.parts_of(holder)[step]
            if (id(holder), last) not in done:  # Another variable may have led here.
                done.add((id(holder), last))
                _set(holder, last, spelled(name, path), old, new, warn)


def _set(
    holder: Any, step: Any, label: str, old: Any, new: Any, warn: Callable[[str], object]
) -> None:
    present = parts.parts_of(holder)[step]
    new = tuple(new) if type(present) is tuple else new
    old = tuple(old) if type(old) is list else old
    if not is_constant(present) or present == new:
        return
    if present == old or old is None:
        parts.put(holder, step, new)
    elif any(rate in label for rate in _RATES) and type(present) is float and old:
        parts.put(holder, step, present * new / old)  # It keeps its place on the schedule.
    elif type(new) is not int:  # A counter goes on from the checkpoint.
        warn(f"`{label}` is {new!r} in the kernel, but stays {present!r}, as the job had set it.")


def set_on_an_optimizer(optimizer: Any, settings: dict[str, Any], others: Iterable[Any]) -> bool:
    """Give an optimizer new values for keywords of its constructor. False if it is not one."""
    torch = sys.modules.get("torch")
    if not (torch and isinstance(optimizer, torch.optim.Optimizer)):
        return False
    if not settings.keys() <= optimizer.defaults.keys():
        return False
    for key, new in settings.items():
        old, optimizer.defaults[key] = optimizer.defaults[key], new
        schedulers = [o for o in others if vars_of(o).get("optimizer") is optimizer]
        for index, group in enumerate(optimizer.param_groups):
            if key != "lr" or not old:
                group[key] = new if group[key] == old else group[key]
            elif group.get("initial_lr", old) == old:
                group["lr"] = new if group["lr"] == old else group["lr"] * new / old
                if "initial_lr" in group:
                    group["initial_lr"] = new
                for scheduler in schedulers:
                    _follow(scheduler, index, group)
    return True


def vars_of(value: Any) -> dict[str, Any]:
    """The attributes of a value, if it has any."""
    return {key: part for (view, key), part in parts.parts_of(value).items() if view == "."}


def _follow(scheduler: Any, index: int, group: dict[str, Any]) -> None:
    own = vars_of(scheduler)
    for name, key in (("base_lrs", "initial_lr"), ("_last_lr", "lr")):
        if name in own:
            own[name][index] = group[key]
    for inner in own.get("_schedulers", ()):
        _follow(inner, index, group)


def spelled(name: str, path: Iterable[Sequence[Any]]) -> str:
    """A setting's place as an expression, such as `opt.param_groups[0]['lr']`."""
    return name + "".join(
        f".{key}" if view == parts.ATTRIBUTE else f"[{key!r}]" for view, key in path
    )
