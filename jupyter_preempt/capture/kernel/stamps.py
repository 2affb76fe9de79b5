"""Quick stamps of a kernel's variables, which show whether a statement has changed them in place."""

from __future__ import annotations

import ctypes
import functools
import re
import sys
import weakref
from collections.abc import Collection, Mapping
from types import FunctionType, MethodType
from typing import Any, NamedTuple

from ...runner.devices import outline
from ...runner.devices.parts import is_a, length_of, parts_of
from ...runner.state import device_names, rng

_NEAR = 300
_IS_A_CACHE = re.compile(r"cache|memo|time|_id$", re.IGNORECASE)
_HOOKS = ("_forward_hooks", "_forward_pre_hooks", "_backward_hooks", "_backward_pre_hooks")


class _Contents(NamedTuple):
    identity: int
    holders: list[weakref.ref[Any]]
    is_placed: bool  # It leads to a tensor or names a device.


class Stamps:
    """Takes cheap hashes of the variables that hold tensors or devices. It keeps no value alive."""

    def __init__(self) -> None:
        self._known: dict[str, _Contents] = {}

    def holders(self, variables: Mapping[str, Any], used: Collection[str]) -> dict[str, list[Any]]:
        """Find the modules, optimizers and parameters in each variable.

        Only a variable that is new or in `used` is searched again.
        """
        found = {}
        for name, value in variables.items():
            known = self._known.get(name)
            if not known or known.identity != id(value) or name in used:
                known = self._known[name] = _contents_of(value)
            if known.is_placed:
                found[name] = [held for ref in known.holders if (held := ref()) is not None]
        return found

    @staticmethod
    def take(
        variables: Mapping[str, Any], holders: Mapping[str, list[Any]], used: Collection[str]
    ) -> dict[str, Any]:
        """Hash each variable's tensors, and also its other parts if it is in `used`."""
        distinct = {id(holder): holder for found in holders.values() for holder in found}
        with sys.modules["torch"]._C.DisableTorchFunction():
            of = {key: _of_a_holder(holder) for key, holder in distinct.items()}
            surfaces = {
                name: surface_of(variables[name]).digest for name in holders if name in used
            }
        return {
            name: ([of[id(holder)] for holder in found], surfaces.get(name))
            for name, found in holders.items()
        }


def _contents_of(value: Any) -> _Contents:
    torch = sys.modules["torch"]
    kinds = torch.nn.Module, torch.optim.Optimizer
    if is_a(value, (*kinds, torch.Tensor)):
        return _Contents(id(value), [weakref.ref(value)], True)
    parts = list(outline.near(value, _NEAR, enters=lambda part: not is_a(part, kinds)))
    holders = [weakref.ref(part) for part in parts if is_a(part, (*kinds, torch.nn.Parameter))]
    has_data = any(is_a(part, torch.Tensor) or device_names.is_device(part) for part in parts[1:])
    can_remove_a_hook = any(is_a(part, torch.utils.hooks.RemovableHandle) for part in parts)
    return _Contents(id(value), holders, bool(holders) or has_data or can_remove_a_hook)


def tensors_of(holder: Any) -> list[Any]:
    """The parameters and buffers of a module or an optimizer, or a tensor itself."""
    torch = sys.modules["torch"]
    if is_a(holder, torch.Tensor):
        return [holder]
    if is_a(holder, torch.optim.Optimizer):
        return [part for group in vars(holder).get("param_groups", ()) for part in group["params"]]
    tables = [
        own.get(kind, {}) for own in _modules_in(holder) for kind in ("_parameters", "_buffers")
    ]
    return [part for table in tables for part in table.values() if part is not None]


def _modules_in(holder: Any) -> list[dict[str, Any]]:
    """The attributes of a module and of those in it. None of a subclass's code runs."""
    found = []
    waiting = [holder]
    seen = {id(holder)}
    while waiting:  # Several times as fast as `modules()`.
        found.append(own := vars(waiting.pop()))
        inside = [part for part in own.get("_modules", {}).values() if part is not None]
        waiting += [part for part in inside if id(part) not in seen]
        seen.update(map(id, inside))
    return found


def _of_a_holder(holder: Any) -> int:
    """Hash the tensors of a module, an optimizer or a tensor, and the keys of a module's hooks."""
    hooks = [key for own in _modules_in(holder) for kind in _HOOKS for key in own.get(kind) or ()]
    return hash((*map(_of_a_tensor, tensors_of(holder)), *hooks))


class Surface(NamedTuple):
    """A stamp of the parts near an object."""

    digest: int
    functions: int  # How many it holds. A handler or a callback that is registered adds one.


def surface_of(value: Any) -> Surface:
    """Hash a value's nearest parts: counters, lengths, plain tensors and generators' states."""
    tensor = sys.modules["torch"].Tensor
    parts = list(outline.near(value, _NEAR))
    found: list[Any] = []
    for part in parts:
        if is_a(part, tensor):
            found.append(_of_a_tensor(part))
        elif outline.is_setting(part):
            found.append(part if part == part else None)  # A NaN's hash is not always the same.
        elif stream := rng.stream_of(part):
            found.append(repr(stream.get()))
        else:
            found.append(length_of(part))
    functions = sum(is_a(part, (FunctionType, MethodType, functools.partial)) for part in parts)
    return Surface(hash(tuple(found)), functions)


def progress_of(value: Any) -> int:
    """Hash the counters and generators near a library's object, such as a game's environment.

    Its texts, flags and lengths are left out, since a cache changes those when it is only read.
    """
    found = []
    for part in outline.near(value, _NEAR):
        if stream := rng.stream_of(part):
            found.append(repr(stream.get()))
        elif not is_a(part, (dict, list, tuple)):
            numbers = (one for one in parts_of(part).items() if type(one[1]) in (int, float))
            found += [repr(one) for one in numbers if not _IS_A_CACHE.search(str(one[0][1]))]
    return hash(tuple(found))


def _of_a_tensor(tensor: Any) -> Any:
    """Stamp a tensor.

    A write through `.data` leaves its version alone, so its first bytes count too.
    """
    try:
        has_bytes = tensor.is_cpu and tensor.data_ptr() and tensor.untyped_storage().nbytes()
        size = min(32, tensor.nbytes) if has_bytes and tensor.is_contiguous() else 0
        start = ctypes.string_at(tensor.data_ptr(), size) if size else b""
        gradient = tensor.grad if tensor.is_leaf else None
        summed = gradient is not None and (id(gradient), gradient._version)
        hooks = tuple(tensor._backward_hooks or ())
        return (
            id(tensor),
            tensor._version,
            tensor.requires_grad,
            tensor.dtype,
            start,
            summed,
            hooks,
        )
    except RuntimeError:  # It is sparse, or was made in inference mode.
        return id(tensor)
