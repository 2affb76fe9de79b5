"""An outline of a value: its settings and the sizes of its parts, with none of its data.

`merge` compares a value with its outline from before the training. What is still as it was then is a
setting, which new hardware may decide differently. What has changed since is the training's work.
"""

from __future__ import annotations

import collections
import sys
from collections.abc import Callable, Container, Iterator
from typing import Any

from ..state import device_names
from ..state.definitions import is_constant
from ..state.packing import ATOMS
from .parts import is_a, length_of, parts_of

# Its "kind" and "size", and an outline for each of its "parts". A setting has its "text" instead.
Outline = dict[str, Any]

_NOTHING: Outline = {}
MOST_PARTS = 100_000  # Further ones count as changed, so their saved values are kept.
_WIDEST = 5000
_DEEPEST = 30
_LONGEST_TEXT = 200


def is_setting(value: Any) -> bool:
    """Whether this is a number, text, None, a device or a dtype, which an outline holds as it is."""
    torch = sys.modules.get("torch")
    return type(value) in ATOMS or bool(torch and type(value) in (torch.device, torch.dtype))


def is_array(value: Any) -> bool:
    """Whether this is a NumPy array or a tensor."""
    numpy, torch = sys.modules.get("numpy"), sys.modules.get("torch")
    return is_a(value, (getattr(numpy, "ndarray", ()), getattr(torch, "Tensor", ())))


def summary_of(value: Any) -> Outline:
    """An outline with no parts."""
    if is_setting(value):
        return {"text": value[:_LONGEST_TEXT] if type(value) in (str, bytes) else value}
    if is_array(value):
        is_lazy = "Uninitialized" in type(value).__name__
        return {
            "kind": "array",
            "size": None if is_lazy else tuple(value.shape),
            "of": str(value.dtype),
            "learns": getattr(value, "requires_grad", None),
        }
    return {"kind": type(value).__name__, "size": length_of(value)}


def has_its_whole_text(setting: Outline) -> bool:
    """Whether the outline of a setting holds all of it. A long string is cut."""
    return type(setting["text"]) not in (str, bytes) or len(setting["text"]) < _LONGEST_TEXT


def matches(outline: Outline | None, value: Any) -> bool:
    """Whether a value equals its outline in text, or in type and size. Its parts are not compared."""
    if outline is None:
        return False
    summary = summary_of(value)
    if "text" in summary:
        return "text" in outline and repr(outline["text"]) == repr(summary["text"])
    return (outline.get("kind"), outline.get("size")) == (summary["kind"], summary["size"])


def outline_of(root: Any, passed_over: Container[int] = ()) -> Outline:
    """The outline of a value and of its parts, as far as the limits above allow.

    The parts whose ids are `passed_over` get one that matches nothing.
    """
    found = {id(root): summary_of(root)}
    waiting, count = collections.deque([(root, 0)]), 0
    while waiting and count < MOST_PARTS:
        value, depth = waiting.popleft()
        if depth > _DEEPEST or is_array(value) or (length_of(value) or 0) > _WIDEST:
            continue
        parts = found[id(value)]["parts"] = {}
        for step, part in parts_of(value).items():
            if not is_constant(step[1]):
                continue
            count += 1
            if id(part) in passed_over or is_setting(part):
                parts[step] = _NOTHING if id(part) in passed_over else summary_of(part)
                continue
            if id(part) not in found:
                found[id(part)] = summary_of(part)
                waiting.append((part, depth + 1))
            parts[step] = found[id(part)]
    return found[id(root)]


def in_common(one: Outline, other: Outline) -> Outline:
    """An outline that matches only what both do."""
    both: dict[tuple[int, int], Outline] = {}

    def of(first: Outline, second: Outline) -> Outline:
        if (id(first), id(second)) not in both:
            common = both[id(first), id(second)] = {
                key: fact
                for key, fact in first.items()
                if key != "parts" and key in second and repr(fact) == repr(second[key])
            }
            if "parts" in first and "parts" in second:
                common["parts"] = {
                    step: of(
                        first["parts"].get(step, _NOTHING), second["parts"].get(step, _NOTHING)
                    )
                    for step in {**first["parts"], **second["parts"]}
                }
        return both[id(first), id(second)]

    return of(one, other)


def near(root: Any, most: int, enters: Callable[[Any], bool] = lambda _: True) -> Iterator[Any]:
    """The value and about `most` of its parts, the nearest first."""
    waiting, seen = collections.deque([root]), {id(root)}
    while waiting:
        value = waiting.popleft()
        yield value
        if len(seen) < most and not is_array(value) and (length_of(value) or 0) <= most:
            for part in parts_of(value).values() if enters(value) else ():
                if id(part) not in seen:
                    seen.add(id(part))
                    waiting.append(part)


def devices_named_in(value: Any, most: int = MOST_PARTS) -> list[Any]:
    """The devices that a value names, and those of its tensors that are not on the CPU."""
    torch, found = sys.modules.get("torch"), []
    for part in near(value, most):
        if device_names.is_device(part):
            found.append(part)
        elif torch and is_a(part, torch.Tensor) and device_names.is_accelerator(part.device):
            found.append(part.device)
    return found
