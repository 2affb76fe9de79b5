"""Puts saved tensors on the devices that `merge` finds for them."""

from __future__ import annotations

import collections
import functools
from collections.abc import Callable, Collection
from typing import Any

import torch

from ...formats.errors import PreemptError
from ..adapters.torch import autograd_graphs
from ..adapters.torch.device_memory import bytes_of
from ..adapters.torch.tensors import CAME_FROM, COMPUTED, hooks_of, is_dense
from ..state import device_names
from ..state.device_names import CHOSEN, HOST
from ..state.memory import OWN_PART
from . import outline
from .outline import Outline
from .parts import is_a
from .unplaced import Unplaced

_COMPARED_AT_ONCE = 32 << 20  # Bytes.


def layout_of(tensor: Any) -> tuple[Any, ...]:
    """The size of a tensor's storage, and how the tensor views it."""
    size = tensor.untyped_storage().nbytes()
    return size, tensor.dtype, tensor.storage_offset(), tuple(tensor.shape), tensor.stride()


def is_trained(tensor: Any) -> bool:
    """Whether an optimizer may hold this tensor, so that it has to stay the same object."""
    return isinstance(tensor, torch.nn.Parameter) or bool(tensor.requires_grad and tensor.is_leaf)


def former_device(tensor: Any) -> str | None:
    """The accelerator that a loaded tensor was saved from."""
    return CAME_FROM.get(tensor.untyped_storage()) if is_dense(tensor) else None


def _are_equal(on_a_device: Any, on_the_host: Any) -> bool:
    pieces = zip(on_a_device.split(_COMPARED_AT_ONCE), on_the_host.split(_COMPARED_AT_ONCE))
    return all(torch.equal(one.cpu(), other) for one, other in pieces)


class Mover:
    """Moves tensors to devices. Those that shared memory go on sharing it on the same device."""

    def __init__(self) -> None:
        self._storages: dict[tuple[Any, Any], Any] = {}
        self._filled: set[Any] = set()
        self._moved: dict[tuple[int, Any], tuple[Any, Any]] = {}

    def fill(self, fresh: Any, saved: Any, may_write: bool = True) -> bool:
        """Copy all of the saved tensor's memory into the other's. False if they do not correspond.

        Without `may_write`, they correspond only if they are equal already.
        """
        if not (is_dense(fresh) and is_dense(saved)) or layout_of(fresh) != layout_of(saved):
            return False
        source, target = saved.untyped_storage(), fresh.untyped_storage()
        if (source, fresh.device) not in self._storages and target not in self._filled:
            if may_write:
                bytes_of(target).copy_(bytes_of(source))
            elif not _are_equal(bytes_of(target), bytes_of(source)):
                return False
            self._storages[source, fresh.device] = target
            self._filled.add(target)
        return self._storages.get((source, fresh.device)) is target

    def data_on(self, saved: Any, device: Any) -> Any:
        """The saved tensor's numbers, as a plain tensor on that device."""
        if not is_dense(saved):
            return saved.detach().to(device)
        source = saved.untyped_storage()
        if (source, device) not in self._storages:
            is_mapped = source in CAME_FROM  # From the checkpoint's files.
            moved = bytes_of(source).to(device, copy=is_mapped)
            self._storages[source, device] = moved.untyped_storage()
        _, dtype, *layout = layout_of(saved)
        data = torch.empty(0, dtype=dtype, device=device)
        data.set_(self._storages[source, device], *layout)
        return data.conj() if saved.is_conj() else data

    def to(self, saved: Any, device: Any) -> Any:
        """Move a tensor to a device. A trained one is changed in place; another may be copied."""
        if device.type == "cuda" and device.index is None:
            device = torch.device("cuda", torch.cuda.current_device())
        if (id(saved), device) not in self._moved:
            self._moved[id(saved), device] = saved, self._move(saved, device)
        return self._moved[id(saved), device][1]

    def _move(self, saved: Any, device: Any) -> Any:
        is_computed = vars(saved).pop(COMPUTED, False)
        moved = saved
        if saved.device != device or former_device(saved):
            data = self.data_on(saved, device)
            if is_trained(saved):
                gradient, saved.grad = saved.grad, None
                saved.data = data
                saved.grad = None if gradient is None else self.to(gradient, device)
            else:
                kind = torch.Tensor if type(saved) is Unplaced else type(saved)
                moved = data if kind is torch.Tensor else data.as_subclass(kind)
                vars(moved).update(vars(saved))
        return autograd_graphs.cut_off(moved) if is_computed else moved


def follow_parameters(optimizer: Any, move: Callable[[Any, Any, Any], Any]) -> None:
    """Move an optimizer's state to its parameters' devices, with `move(tensor, device, parameter)`."""
    for group in optimizer.param_groups:
        counts_there = group.get("fused") or group.get("capturable")
        for parameter in group["params"]:
            state = optimizer.state.get(parameter, {})
            for name, value in state.items():
                if type(value) is Unplaced:
                    value.__class__ = torch.Tensor
                if type(value) is torch.Tensor and not vars(value).get("is_paged"):
                    is_a_count = name == "step" and not counts_there
                    device = torch.device("cpu") if is_a_count else parameter.device
                    state[name] = move(value, device, parameter)


class Placement:
    """The tensors' side of a merge: each gets a device from its counterpart, or from its owner."""

    def __init__(self, warn: Callable[[str], object], strict: bool, in_place: bool) -> None:
        self._warn = warn
        self._strict = strict
        self._in_place = in_place
        self._mover = Mover()
        self._done: dict[int, Any] = {}
        self._unfit: set[int] = set()
        self._cast: set[int] = set()
        self._moved_on: set[int] = set()  # Trained tensors that no counterpart has put on the GPU.
        # For the memory of each fresh tensor on a device, how many places refer to it.
        self.holders: collections.Counter[Any] = collections.Counter()
        self.chosen: Any = None  # The GPU that the code chooses here, where it had none before.
        self.takes_hooks = True  # False while statements that may register them are still to run.
        self.seen: dict[int, str] = {}  # By id: CHOSEN or HOST, where the kernel saw it being put.

    def _mark_done(self, tensor: Any) -> Any:
        self._done[id(tensor)] = tensor
        return tensor

    def to(self, saved: Any, device: Any) -> Any:
        """Put a saved tensor on a device that is known."""
        return self._mark_done(self._mover.to(saved, device))

    def pair(self, saved: Any, fresh: Any, before: Outline | None, label: str) -> Any:
        """Put a saved tensor where its counterpart is. Returns `fresh` if that takes its place."""
        is_lazy = torch.nn.parameter.is_lazy
        if is_lazy(saved):
            return fresh if is_lazy(fresh) else self._mark_done(saved)
        if is_lazy(fresh) or fresh.is_meta:
            return saved
        if outline.matches(before, saved) and saved.shape != fresh.shape:
            if saved.requires_grad:
                self._does_not_fit(saved, fresh, label)
            return fresh
        # As after `if gpu: model.half()`.
        had_this_type = (before or {}).get("of") == str(saved.dtype)
        is_cast = had_this_type and saved.dtype != fresh.dtype
        if is_trained(saved) and is_trained(fresh):
            is_a_setting = (before or {}).get("learns") == saved.requires_grad
            learns = fresh.requires_grad if is_a_setting else saved.requires_grad
            self._give_numbers(saved, fresh, is_cast)
            fresh.requires_grad = learns
            return fresh
        if self._in_place and self._fill_for_a_graph(saved, fresh, label):
            return fresh
        if self._reuse(saved, fresh):
            return fresh
        moved = self._mover.to(saved, fresh.device)
        return self._mark_done(moved.to(fresh.dtype) if is_cast else moved)

    def _reuse(self, saved: Any, fresh: Any) -> bool:
        """Take the fresh tensor's memory, so that the device need not hold both. True if it did."""
        is_data = all(
            type(t) is torch.Tensor and not (t.requires_grad or vars(t)) for t in (saved, fresh)
        )
        if not (is_data and is_dense(fresh)) or fresh.is_cpu or fresh.nbytes < OWN_PART:
            return False
        # Another holder may be one whose numbers are to stay the fresh ones.
        return self._mover.fill(fresh, saved, may_write=self.holders[fresh.untyped_storage()] == 1)

    def _fill_for_a_graph(self, saved: Any, fresh: Any, label: str) -> bool:
        """Copy into the fresh tensor's memory, if a CUDA graph may use that. Says whether it did."""
        if fresh.is_cpu and not fresh.is_pinned():
            return False
        if self._mover.fill(fresh, saved):
            return True
        if layout_of(fresh) == layout_of(saved):
            self._warn(
                f"`{label}` does not share its memory as it did when the CUDA graph was "
                "captured. If the graph uses it, the result will differ."
            )
        return False

    def _give_numbers(self, saved: Any, fresh: Any, is_cast: bool) -> None:
        device = fresh.device
        if self.seen.get(id(saved)) == CHOSEN and fresh.is_cpu and self.chosen is not None:
            device = self.chosen
            self._moved_on.add(id(fresh))
        gradient, fresh.grad = fresh.grad, None
        fits = saved.shape == fresh.shape and (is_cast or saved.dtype == fresh.dtype)
        if device != fresh.device or not fits:
            fresh.data = self._mover.to(saved.detach(), device)
        elif not self._mover.fill(fresh, saved):
            fresh.data.copy_(saved.detach())
        fresh.requires_grad = saved.requires_grad
        if saved.grad is not None:
            fresh.grad = self._gradient_for(fresh, saved.grad, gradient)
        if is_cast:
            self._cast.add(id(fresh))
        for name, value in vars(saved).items():
            vars(fresh).setdefault(name, value)
        for name, hooks in hooks_of(saved).items() if self.takes_hooks else ():
            setattr(fresh, name, getattr(fresh, name) or hooks)

    def _gradient_for(self, fresh: Any, saved_gradient: Any, own_gradient: Any) -> Any:
        """The saved gradient on `fresh`'s device; for a CUDA graph, in the memory of its own one."""
        has_a_place = self._in_place and own_gradient is not None
        if has_a_place and self._mover.fill(own_gradient, saved_gradient):
            return own_gradient
        return self._mover.to(saved_gradient, fresh.device).to(fresh.dtype)

    def _does_not_fit(self, saved: Any, fresh: Any, label: str) -> None:
        sizes = f"`{label}` has the shape {tuple(fresh.shape)} here, and had {tuple(saved.shape)}"
        if self._strict:
            raise PreemptError(
                f"{sizes} at the checkpoint, so what it has learned does not fit. Resume the job on "
                "the hardware that it had."
            )
        if not self._unfit:
            self._warn(f"{sizes} in the kernel, so what it learned there is not used.")
        self._unfit.add(id(fresh))

    def place_owned(self, objects: Collection[Any], is_fresh: Callable[[Any], bool]) -> None:
        """Place the trained tensors with no counterpart, then buffers and optimizers' state."""
        for tensor in objects:
            if is_a(tensor, torch.Tensor) and is_trained(tensor) and not is_fresh(tensor):
                self.alone(tensor)
        for value in objects:
            if is_a(value, torch.nn.Module) and "_parameters" in vars(value):
                self._place_buffers(value)
            elif is_a(value, torch.optim.Optimizer) and "state" in vars(value):
                for parameter in [p for p in value.state if id(p) in self._unfit]:
                    del value.state[parameter]
                follow_parameters(value, functools.partial(self._place_state, is_fresh))

    def _place_buffers(self, module: Any) -> None:
        parameters = list(module.parameters())
        if parameters and self._moved_on.issuperset(map(id, parameters)):
            for part in module.modules():
                for name, buffer in part._buffers.items():
                    if buffer is not None:
                        part._buffers[name] = self.to(buffer, parameters[0].device)

    def _place_state(self, is_fresh: Any, tensor: Any, device: Any, parameter: Any) -> Any:
        if tensor.device != device or not is_fresh(tensor):
            tensor = self._mover.to(tensor, device)
        if id(parameter) in self._cast and tensor.shape == parameter.shape and tensor.dim():
            tensor = tensor.to(parameter.dtype)
        return self._mark_done(tensor)

    def alone(self, saved: Any) -> Any:
        """Place a saved tensor that has no fresh counterpart."""
        if id(saved) in self._done or not saved.is_cpu or hasattr(type(saved), "to_local"):
            return saved
        for hooks in () if self.takes_hooks else hooks_of(saved).values():
            hooks.clear()
        if former := former_device(saved):
            return self.to(saved, device_names.present(former))
        may_move = self.chosen is not None and self.seen.get(id(saved)) != HOST
        if may_move and is_trained(saved):
            self._moved_on.add(id(saved))
            return self.to(saved, self.chosen)
        moved = self._mover.to(saved, saved.device)
        if may_move and type(moved) is torch.Tensor and is_dense(moved) and not moved.requires_grad:
            moved.__class__ = Unplaced
        return self._mark_done(moved)
