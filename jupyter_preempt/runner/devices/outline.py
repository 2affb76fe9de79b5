"""An outline of a value: its settings and the sizes of its parts, with none of its data.

`merge` compares a value with its outline from before the training. What is still as it was then is a
setting, which new hardware may decide differently. What has changed since is the training's work.
"""

from __future__ import annotations

import collections
import sys
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from ..state import device_names
from ..state.definitions import is_constant
from ..state.packing import ATOMS
from .parts import ATTRIBUTE, is_a, length_of, parts_of

# Its "kind" and "size", and an outline for each of its "parts". A setting has its "text" instead.
Outline = dict[str, Any]

_NOTHING: Outline = {}
MOST_PARTS = 100_000  # Further ones count as changed, so their saved values are kept.
_WIDEST = 5000
_DEEPEST = 30
_LONGEST_TEXT = 200
_MODE = ATTRIBUTE, "training"  # What `model.eval()` sets.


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


def matches(outline: Outline | None, value: Any) -> bool:
    """Whether a value equals its outline in text, or in type and size. Its parts are not compared."""
    if outline is None:
        return False
    summary = summary_of(value)
    if "text" in summary:
        return "text" in outline and repr(outline["text"]) == repr(summary["text"])
    return (outline.get("kind"), outline.get("size")) == (summary["kind"], summary["size"])


def outline_of(root: Any) -> Outline:
    """The outline of a value and of its parts, as far as the limits above allow."""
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
            if is_setting(part):
                parts[step] = summary_of(part)
                continue
            if id(part) not in found:
                found[id(part)] = summary_of(part)
                waiting.append((part, depth + 1))
            parts[step] = found[id(part)]
    return found[id(root)]


def _facts(outline: Outline) -> dict[str, str]:
    return {key: repr(fact) for key, fact in outline.items() if key != "parts"}


def differs(outline: Outline | None, value: Any) -> bool:
    """Whether a value has other settings or sizes than an outline, apart from devices and modes."""
    waiting, seen = [(outline or _NOTHING, outline_of(value))], set()
    while waiting:
        then, now = waiting.pop()
        if id(then) in seen or device_names.is_device(now.get("text")):
            continue
        seen.add(id(then))
        if _facts(then) != _facts(now):
            return True
        if "parts" in then and "parts" in now:
            if then["parts"].keys() != now["parts"].keys():
                return True
            waiting += [(one, now["parts"][s]) for s, one in then["parts"].items() if s != _MODE]
    return False


def where_equal(known: Outline, one: Outline, other: Outline) -> Outline:
    """An outline that matches what `known` does, in the places where the other two are equal."""
    made: dict[int, Outline] = {}

    def of(own: Outline, first: Outline, second: Outline) -> Outline:
        if id(own) not in made:
            result = made[id(own)] = dict(own) if _facts(first) == _facts(second) else {}
            if "parts" in own:
                earlier, later = first.get("parts", {}), second.get("parts", {})
                result["parts"] = dict.fromkeys(later.keys() - earlier.keys(), _NOTHING)
                for step, part in own["parts"].items():
                    inner = earlier.get(step, _NOTHING), later.get(step, _NOTHING)
                    result["parts"][step] = of(part, *inner)
        return made[id(own)]

    return of(known, one, other)


def other_sizes(here: Mapping[str, Any], before: Mapping[Any, Outline]) -> list[str]:
    """Say which whole numbers, lengths and batch sizes are not what a training had in the kernel."""
    found = []
    for name in sorted(here.keys() & before.keys()):
        what, then = _size_in(name, before[name])
        now = _size_in(name, outline_of(here[name]))[1]
        if then and now and now != then:  # A count of GPUs or of workers is 0 in the kernel.
            found.append(f"{what} was {then} there and is {now} here")
    return found


def _size_in(name: str, known: Outline) -> tuple[str, int | None]:
    what = f"`{name}`"
    if batch_size := known.get("parts", {}).get((ATTRIBUTE, "batch_size")):
        what, known = f"`{name}.batch_size`", batch_size
    if "text" in known:
        return what, known["text"] if type(known["text"]) is int else None
    return f"the size of {what}", known.get("size")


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
