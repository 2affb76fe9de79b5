"""Merges trained values into the same values as the code has set them up on this hardware.

The *saved* values were loaded onto the host. The *fresh* ones were made here, by the same code. The
two graphs are walked side by side, along with an outline of the saved values from before training:

- A module, and a tensor that is trained, stays the fresh object, with its device, hooks and wrappers.
  It gets the saved numbers. Other objects stay the saved ones.
- A setting or a size that training has not changed is the fresh one. One that it has changed is kept.
- What only the saved values have, such as an optimizer's state, follows what it belongs to.
"""

from __future__ import annotations

import collections
import re
from collections.abc import Callable, Collection, Iterable, Mapping
from types import FunctionType, MethodType
from typing import Any, NamedTuple

import torch

from ...formats.errors import PreemptError
from ..adapters.torch.resharding import SavedShard, Shards, is_sharded
from ..adapters.torch.tensors import is_dense
from ..state import device_names, rng
from ..state.definitions import is_constant
from ..state.open_files import adapter_of
from ..state.reducers import Missing
from . import outline, references
from .outline import Outline
from .parts import ATTRIBUTE, ITEM, Step, is_a, parts_of, put, remove
from .placement import Placement, is_trained

_ABSENT: Any = object()
# These describe the hardware or the process, and hold nothing that was learned.
_OF_THE_HARDWARE = re.compile(
    r"torch\.distributed\.(device_mesh|fsdp\._fully_shard\._fsdp_\w+)\..*|torch\.(cuda\.streams\.)?Stream"
    r"|accelerate\.state\.(Partial|Accelerator)State|accelerate\.hooks\..*"
)
_THE_DEVICE = re.compile(r"_?(execution_)?device", re.IGNORECASE)
_TABLES_OF_A_MODULE = ("_parameters", "_buffers", "_modules")


class _Pair(NamedTuple):
    saved: Any
    fresh: Any
    result: Any  # One of the two.
    before: Outline | None
    label: str


class Merge:
    """One merge of saved values with fresh ones."""

    def __init__(self, warn: Callable[[str], object], strict: bool, in_place: bool = False) -> None:
        """With `strict`, trained numbers that do not fit are an error.

        With `in_place`, every tensor keeps the fresh one's memory, as a CUDA graph needs.
        """
        self._strict = strict
        self.placement = Placement(warn, strict, in_place)
        self.shards = Shards()
        # By id: an object, and what takes its place.
        self._results: dict[int, tuple[Any, Any]] = {}
        self._pairs: collections.deque[_Pair] = collections.deque()
        self._by_tensors: collections.deque[_Pair] = collections.deque()  # Their keys come first.
        self._reserved: set[int] = set()
        self._untouched: set[Any] = set()  # Saved storages that no training has had.
        self._bound: list[tuple[Any, list[Any], str]] = []  # Modules that rely on their parameters.

    def keep_what_only_these_have(self, mates: Collection[str], saved: Mapping[Any, Any]) -> None:
        """Let the fresh tensors keep their numbers where no other saved variable has their memory."""

        def memory_in(names: Iterable[Any]) -> set[Any]:
            met = references.replace_within([[saved[n] for n in names]], lambda step, part: part)
            tensors = (part for part in met.values() if is_a(part, torch.Tensor))
            return {tensor.untyped_storage() for tensor in tensors if is_dense(tensor)}

        if theirs := memory_in(saved.keys() & mates):
            self._untouched = theirs - memory_in(saved.keys() - mates)

    def run(
        self,
        saved: dict[Any, Any],
        fresh: dict[Any, Any],
        before: Mapping[Any, Outline | None],
        others: Collection[Any] = (),
    ) -> list[Any]:
        """Merge the dicts in place, leaving the results in `saved`. Returns every object in them.

        `before` has an outline of each saved value from before training. `others` are fresh objects
        that are known not to be the counterpart of any saved one.
        """
        self._reserved = set(map(id, others))
        native = references.replace_within([fresh], self._count_holder)
        for name in _largest_first(saved, fresh):
            label = name if isinstance(name, str) else name[-1]
            saved[name] = self._pair(saved[name], fresh[name], before.get(name), label)
            self._work_through(self._pairs)
        self._work_through(self._by_tensors)
        met = references.replace_within([fresh, saved], lambda step, part: self.result(part))
        self._check_bound_modules()

        def placed(step: Step, part: Any) -> Any:
            if is_a(part, SavedShard):
                return self.shards.alone(part)
            is_loose = is_a(part, torch.Tensor) and id(part) not in native
            return self.placement.alone(part) if is_loose else part

        self.placement.place_owned(met.values(), lambda tensor: id(tensor) in native)
        met = references.replace_within([saved], placed)
        for holder in met.values():
            if id(holder) not in native and not is_a(holder, tuple):
                self._name_devices_in(holder, flips=holder is not saved)
        return list(met.values())

    def _count_holder(self, step: Step, part: Any) -> Any:
        if is_a(part, torch.Tensor) and is_dense(part) and not torch.nn.parameter.is_lazy(part):
            self.placement.holders[part.untyped_storage()] += 1
        return part

    def result(self, value: Any) -> Any:
        """The object that has taken the place of a saved or fresh one."""
        return self._results[id(value)][1] if id(value) in self._results else value

    def _work_through(self, queue: collections.deque[_Pair]) -> None:
        while self._pairs or queue:
            self._look_inside((self._pairs or queue).popleft())

    def _settle(self, saved: Any, fresh: Any, result: Any) -> Any:
        self._results[id(saved)] = saved, result
        self._results.setdefault(id(fresh), (fresh, result))
        return result

    def _pair(self, saved: Any, fresh: Any, before: Outline | None, label: str) -> Any:
        """Choose what takes the place of two counterparts, and queue their parts to be paired."""
        if outline.is_setting(saved):
            is_device = device_names.is_device(saved) and device_names.is_device(fresh)
            return fresh if outline.matches(before, saved) or (is_device and not before) else saved
        if saved is fresh or id(saved) in self._results:
            return self.result(saved)
        if is_a(saved, Missing) or (_is_of_the_hardware(saved) and _is_of_the_hardware(fresh)):
            return saved if fresh is None else self._settle(saved, fresh, fresh)
        if id(fresh) in self._results or id(fresh) in self._reserved:
            return saved
        return self._pair_by_kind(saved, fresh, before, label)

    def _pair_by_kind(self, saved: Any, fresh: Any, before: Outline | None, label: str) -> Any:
        if is_a(saved, (torch.Tensor, SavedShard)) and is_a(fresh, torch.Tensor):
            return self._pair_tensors(saved, fresh, before, label)
        if is_a(saved, torch.nn.Module) and is_a(fresh, torch.nn.Module):
            return self._pair_modules(saved, fresh, before, label)
        if is_a(saved, torch.Generator) and is_a(fresh, torch.Generator):
            return self._settle(saved, fresh, _with_the_state_of(saved, fresh))
        is_another_function = type(saved) is FunctionType and not _has_the_code_of(saved, fresh)
        if is_another_function or is_a(saved, (MethodType, type)) or adapter_of(saved):
            return saved
        if hasattr(type(saved), "__next__") and type(saved) is not type(fresh):
            return saved  # An outline does not show how far it has got.
        return self._pair_containers(saved, fresh, before, label)

    def _pair_containers(self, saved: Any, fresh: Any, before: Outline | None, label: str) -> Any:
        """The saved one stays, unless training left it alone and this hardware makes another."""
        is_alike = type(saved).__name__ == type(fresh).__name__
        is_resized = not is_a(saved, dict) and not outline.matches(before, fresh)
        if outline.matches(before, saved) and (is_resized or not is_alike):
            # Equal tuples may be one object by chance, and a setting stands for it only here.
            if not (is_a(saved, tuple) or outline.is_setting(fresh)):
                self._results[id(saved)] = saved, fresh
            return fresh
        if not is_alike or outline.is_array(saved) or not (is_a(saved, dict) or parts_of(saved)):
            return saved
        if is_a(saved, tuple):
            return self._pair_tuples(saved, fresh, before, label)
        has_tensor_keys = is_a(saved, dict) and is_a(
            next(iter(saved), 0), (torch.Tensor, SavedShard)
        )
        queue = self._by_tensors if has_tensor_keys else self._pairs
        queue.append(_Pair(saved, fresh, saved, before, label))
        return self._settle(saved, fresh, saved)

    def _pair_tensors(self, saved: Any, fresh: Any, before: Outline | None, label: str) -> Any:
        if is_a(saved, SavedShard) or is_sharded(fresh):
            return self._settle(saved, fresh, self.shards.pair(saved, fresh, label))
        if self._untouched and is_dense(saved) and saved.untyped_storage() in self._untouched:
            return self._settle(saved, fresh, fresh)
        result = self.placement.pair(saved, fresh, before, label)
        return self._settle(saved, fresh, fresh) if result is fresh else result

    def _pair_tuples(self, saved: Any, fresh: Any, before: Outline | None, label: str) -> Any:
        new, then = parts_of(fresh), (before or {}).get("parts", {})
        items = [
            self._pair(part, new[step], then.get(step), label) if step in new else part
            for step, part in parts_of(saved).items()
            if step[0] == ITEM
        ]
        is_same = all(one is other for one, other in zip(items, saved))
        return saved if is_same else tuple.__new__(type(saved), items)

    def _pair_modules(self, saved: Any, fresh: Any, before: Outline | None, label: str) -> Any:
        """Pair two modules, keeping this hardware's wrappers (DDP) and replacements (SyncBatchNorm)."""
        saved_inside, fresh_inside = _wrapped_by(saved), _wrapped_by(fresh)
        is_alike = type(saved).__name__.removeprefix("FSDP") == type(fresh).__name__.removeprefix(
            "FSDP"
        )
        if _relies_on_its_parameters(fresh):
            self._bound.append((fresh, list(fresh.parameters()), label))
        is_ddp = is_a(fresh, torch.nn.parallel.DistributedDataParallel)
        if (is_alike and not is_ddp) or (saved_inside is saved and fresh_inside is fresh):
            result = fresh if is_alike or outline.matches(before, saved) else saved
            self._pairs.append(_Pair(saved, fresh, result, before, label))
            return self._settle(saved, fresh, result)
        before_inside = before
        if before and saved_inside is not saved:
            inside = before.get("parts", {}).get((ATTRIBUTE, "_modules"), {}).get("parts", {})
            before_inside = next(iter(inside.values()), None)
        inner = self._pair(saved_inside, fresh_inside, before_inside, label)
        if fresh_inside is not fresh:
            fresh._modules[next(iter(fresh._modules))] = inner
            fresh.training = saved.training
            return fresh if saved_inside is saved else self._settle(saved, fresh, fresh)
        if not (before or self._strict):  # The code has wrapped it since.
            return saved
        self._results[id(saved)] = saved, inner
        return inner

    def _look_inside(self, pair: _Pair) -> None:
        """Give the result of a pair the merged parts of both sides."""
        saved, fresh, result = pair.saved, pair.fresh, pair.result
        new, outlines = parts_of(fresh), (pair.before or {}).get("parts")
        if is_a(saved, (list, collections.deque)) and not outline.matches(pair.before, saved):
            # A resume has repeated some steps, which may have written the first items of a record.
            has_only_grown = is_a(saved, list) and outline.matches(pair.before, fresh)
            outlines = outlines if has_only_grown and not self._strict else None
        merged = self._merge_saved_parts(pair, new, outlines or {})
        if outlines is not None:  # Add what only this hardware's set-up makes.
            for step, part in new.items():
                if step[0] != ITEM and is_constant(step[1]) and step not in outlines:
                    merged.setdefault(step, part)
        _set_parts(result, merged)
        if type(saved) is not type(fresh) and type(saved).__name__ == type(fresh).__name__:
            result.__class__ = type(fresh)  # The class was defined again here.

    def _merge_saved_parts(
        self, pair: _Pair, new: dict[Step, Any], outlines: dict[Step, Outline]
    ) -> dict[Step, Any]:
        """Pair each part of the saved object with its counterpart among the `new` parts."""
        keeps_its_hooks = pair.result is pair.fresh and _relies_on_its_parameters(pair.fresh)
        merged: dict[Step, Any] = dict(new) if keeps_its_hooks else {}
        for step, part in parts_of(pair.saved).items():
            view, key = step
            own = step if is_constant(key) else (view, self.result(key))
            known = outlines.get(step) if is_constant(key) else None
            if keeps_its_hooks and (own not in new or re.search("hook|composable", key)):
                continue
            if own in new:
                merged[step] = self._pair(part, new[own], known, _spelled(pair.label, step))
            elif view == ITEM or not outline.matches(known, part):
                merged[step] = part  # Otherwise it is a setting that this hardware leaves out.
        return merged

    def _check_bound_modules(self) -> None:
        for module, parameters, label in self._bound:
            if list(map(id, module.parameters())) != list(map(id, parameters)):
                raise PreemptError(
                    f"`{label}` has other parameters than it had at the job's first step, so it "
                    "cannot be set up anew. Resume the job on the hardware that it had."
                )

    def _name_devices_in(self, holder: Any, flips: bool) -> None:
        flips = flips and id(holder) not in self._results and not _is_a_model_on_the_host(holder)
        chosen = self.placement.chosen if flips else None
        for step, part in parts_of(holder).items():
            other = device_names.here(step[1], part)
            is_the_cpu = device_names.is_device(part) and str(part) == "cpu"
            if is_the_cpu and chosen is not None and _THE_DEVICE.fullmatch(str(step[1])):
                other = device_names.spelled_like(part, chosen)
            if other is not part:
                put(holder, step, other)


def _set_parts(holder: Any, parts: dict[Step, Any]) -> None:
    """Make `holder` hold exactly these parts."""
    present = parts_of(holder)
    for step in [step for step in present if step not in parts]:
        remove(holder, step)
    for step, part in parts.items():
        if present.get(step, _ABSENT) is not part:
            put(holder, step, part)


def _largest_first(saved: Mapping[Any, Any], fresh: Mapping[Any, Any]) -> list[Any]:
    """Order the variables so that a whole is paired before its parts, and a model before a copy.

    A variable such as `layer` may lead to another part of the model on each side. So may a module's
    list of all layers, which comes last.
    """
    parts = {name: list(outline.near(saved[name], 20_000)) for name in saved if name in fresh}
    optimizers = [v for found in parts.values() for v in found if is_a(v, torch.optim.Optimizer)]
    optimized = {
        id(p) for o in optimizers for g in vars(o).get("param_groups", ()) for p in g["params"]
    }

    def size(name: Any) -> tuple[bool, int, bool, int]:
        tensors = [part for part in parts[name] if is_a(part, (torch.Tensor, SavedShard))]
        trained = [part for part in tensors if is_trained(part)]
        is_a_module = is_a(saved[name], torch.nn.Module)
        is_own = not (isinstance(name, str) and ":" in name)
        return is_own, len(trained), is_a_module, len(optimized.intersection(map(id, trained)))

    return sorted(parts, key=size, reverse=True)


def _is_a_model_on_the_host(value: Any) -> bool:
    is_a_model = is_a(value, torch.nn.Module) and "_modules" in vars(value)
    return is_a_model and {p.device.type for p in torch.nn.Module.parameters(value)} == {"cpu"}


def _has_the_code_of(function: FunctionType, other: Any) -> bool:
    """Whether both were made by one `def`, so that their closures correspond."""
    if type(other) is not FunctionType:
        return False
    one, two = function.__code__, other.__code__
    return (one.co_name, set(one.co_freevars)) == (two.co_name, set(two.co_freevars))


def _is_of_the_hardware(value: Any) -> bool:
    kind = type(value)
    return _OF_THE_HARDWARE.fullmatch(f"{kind.__module__}.{kind.__name__}") is not None


def _relies_on_its_parameters(module: Any) -> bool:
    is_fsdp = hasattr(type(module), "_get_fsdp_state")
    return is_fsdp or is_a(module, torch.nn.parallel.DistributedDataParallel)


def _with_the_state_of(saved: Any, fresh: Any) -> Any:
    if saved.device.type == fresh.device.type:
        return fresh.set_state(saved.get_state())
    return fresh.manual_seed(rng.seed_from(bytes(saved.get_state().tolist())))


def _wrapped_by(module: Any) -> Any:
    """The module inside a wrapper such as DDP, or the module itself if it is no wrapper."""
    inside = list(module._modules)
    is_a_wrapper = inside in (["module"], ["_orig_mod"]) and not module._parameters
    return module._modules[inside[0]] if is_a_wrapper else module


def _spelled(label: str, step: Step) -> str:
    view, key = step
    if type(key) is not str:
        return f"{label}[{key if view == ITEM else '…'}]"
    return label if key in _TABLES_OF_A_MODULE else f"{label}.{key}"
