"""Saves tensors, optimizers and generators, with the parts that torch's own pickling leaves out."""

from __future__ import annotations

import ctypes
import functools
import os
import weakref
from types import FunctionType
from typing import Any

import torch

from ...flow import frames
from ...state import device_names, rng
from ...state.memory import OWN_PART, Region, Span, view_of
from ...state.packing import UNPACKING, Packer
from ...state.reducers import by_attributes, by_reference
from ...state.registry import (
    GLANCES,
    HOST_MEMORY,
    IN_PLACE,
    MEMORY,
    STORED,
    SUMMARIES,
    content_of,
    reduces,
    resolve,
    stored,
)
from ...state.unpacking import Purpose, Unpacking
from ...state.variables import closure_of
from ...workdir import append_tracking
from .. import autocast_state
from . import autocast_cache, autograd_graphs, backward_order
from .device_memory import DeviceStorage, bytes_of, fill, sums_of

# The device that a storage on the host was saved from. A pulled one goes back there with a job.
CAME_FROM: weakref.WeakKeyDictionary[Any, str] = weakref.WeakKeyDictionary()
COMPUTED = "_preempt_computed"  # Marks a tensor that `merge` has yet to cut off from its graph.
HOOKS = ("_backward_hooks", "_post_accumulate_grad_hooks")


def hooks_of(tensor: Any) -> dict[str, Any]:
    """A tensor's backward hooks, by the attribute that holds them."""
    return {name: getattr(tensor, name) for name in HOOKS if getattr(tensor, name, None)}


def is_dense(tensor: Any) -> bool:
    """Whether it is only a view of one storage. A subclass with a pickle of its own is not."""
    kind = type(tensor)
    ordinary = (
        kind.__reduce_ex__ in (torch.Tensor.__reduce_ex__, torch.nn.Parameter.__reduce_ex__)
        and kind.__torch_dispatch__ is torch.Tensor.__torch_dispatch__
        and not kind.__dict__.get("__slots__")
    )
    return (
        (ordinary or id(kind) in STORED)
        and tensor.layout is torch.strided
        and not (tensor.is_quantized or tensor.is_nested or tensor.is_meta)
    )


def _is_plain(tensor: Any) -> bool:
    kind = type(tensor)
    return (kind in (torch.Tensor, torch.nn.Parameter) or id(kind) in STORED) and is_dense(tensor)


@reduces(torch.UntypedStorage)
def _storage(packer: Packer, storage: Any) -> Any:
    device, size = CAME_FROM.get(storage) or str(storage.device), storage.nbytes()
    if device != "cpu":
        packer.note("on a device", storage)
    if not size:
        return _revive_storage, (UNPACKING, None, 0, device)
    if storage.device.type == "cpu":
        span = span_on_the_host(storage)
    else:
        span = Span.of(DeviceStorage(storage), "torch.allocate")
    return _revive_storage, (UNPACKING, span, size, device, packer.packing.places.name_of(storage))


def span_on_the_host(storage: Any) -> Span:
    """The memory of a storage that is not on a device."""
    # A device or another process can write to pinned or shared memory unseen.
    is_open = storage.is_shared() or (torch.cuda.is_initialized() and storage.is_pinned())
    allocator = "torch.allocate-shared" if storage.is_shared() else "torch.allocate"
    return Span(storage.data_ptr(), storage.nbytes(), storage, allocator, watchable=not is_open)


def _host_memory(tensor: Any) -> Span | None:
    if not _is_plain(tensor) or tensor.device.type != "cpu" or vars(tensor).get("is_paged"):
        return None
    storage = tensor.untyped_storage()
    return span_on_the_host(storage) if storage.nbytes() else None


def _glance(tensor: Any) -> Any:
    is_plain = tensor.is_cpu and tensor.layout is torch.strided and not tensor.is_quantized
    if not is_plain or tensor.is_nested or tensor.requires_grad or tensor.grad is not None:
        return None
    if tensor.nbytes >= OWN_PART or not (tensor.is_contiguous() and (address := tensor.data_ptr())):
        return None
    return (address, tensor.shape, tensor.dtype), ctypes.string_at(address, tensor.nbytes)


HOST_MEMORY[torch.Tensor] = _host_memory
GLANCES[torch.Tensor] = _glance


@reduces(torch.device)
def _device(packer: Packer, device: Any) -> Any:
    return _revive_device, (str(device),)


@stored("torch.device")
def _revive_device(name: str) -> Any:
    return device_names.present(name)


@content_of(torch.device)
def _device_content(device: Any) -> Any:
    return device.__reduce__()


@reduces(torch.storage.TypedStorage)
def _typed_storage(packer: Packer, storage: Any) -> Any:
    return _revive_typed, (storage._untyped_storage, storage.dtype)


@stored("torch.typed-storage")
def _revive_typed(storage: Any, dtype: Any) -> Any:
    return torch.storage.TypedStorage(wrap_storage=storage, dtype=dtype, _internal=True)


@stored("torch.allocate")
def _allocate(size: int) -> tuple[int, Any]:
    storage = torch.UntypedStorage(size, device="cpu")
    return storage.data_ptr(), storage


@stored("torch.allocate-shared")
def _allocate_shared(size: int) -> tuple[int, Any]:
    storage = torch.UntypedStorage._new_shared(size, device="cpu")
    return storage.data_ptr(), storage


@stored("torch.storage")
def _revive_storage(
    unpacking: Unpacking,
    memory: tuple[Region, int] | None,
    size: int,
    device: str,
    place: Any = None,
) -> Any:
    target = device_names.present(device)
    storage = None if unpacking.on_host else unpacking.places.claim(place)
    is_new = storage is None or storage.nbytes() != size or storage.device != target
    if is_new and (target.type == "cpu" or unpacking.on_host or (memory and memory[0].is_hollow)):
        return _left_on_the_host(unpacking, memory, size, device)
    if is_new:
        storage = torch.empty(size, dtype=torch.uint8, device=target).untyped_storage()
    if memory and size == memory[0].size and target.type != "cpu":
        fill(storage, memory[0], is_new)
    elif memory:
        bytes_of(storage).copy_(bytes_of(on_the_host(memory, size, briefly=True)))
    return storage


def _left_on_the_host(
    unpacking: Unpacking, memory: tuple[Region, int] | None, size: int, device: str
) -> Any:
    """A host storage. If it is to go back to a device later, `CAME_FROM` says to which."""
    storage = on_the_host(memory, size, briefly=unpacking.on_host and device != "cpu")
    if device != "cpu" and (unpacking.on_host or unpacking.purpose is Purpose.PULL):
        CAME_FROM[storage] = device
    return storage


def on_the_host(memory: tuple[Region, int] | None, size: int, briefly: bool) -> Any:
    """A storage in saved memory. One that is needed only `briefly` is mapped from its pieces."""
    if memory is None:
        return torch.UntypedStorage(0, device="cpu")
    region, offset = memory
    if (
        not briefly
        and isinstance(region.owner, torch.UntypedStorage)
        and size == region.owner.nbytes()
    ):
        return region.owner
    view = region.mapped() if briefly else region.view
    return torch.frombuffer(view, dtype=torch.uint8, count=size, offset=offset).untyped_storage()


@reduces(torch.Tensor)
def _tensor(packer: Packer, tensor: Any) -> Any:
    if type(tensor) in (torch.Tensor, torch.nn.Parameter):
        return _reduce_tensor(packer, tensor)
    with torch._C.DisableTorchFunctionSubclass():
        return _reduce_tensor(packer, tensor)


def _is_a_view_of_a_leaf(tensor: Any) -> bool:
    """Not once the leaf has been given other `.data`, as FSDP does. The view keeps the old memory."""
    base = tensor._base
    if base is None or not base.is_leaf or base.dtype is not tensor.dtype:
        return False
    return base.untyped_storage() is tensor.untyped_storage()


def _reduce_tensor(packer: Packer, tensor: Any) -> Any:
    if not is_dense(tensor):
        return None
    if vars(tensor).get("is_paged"):
        return resolve("bitsandbytes.reduce-paged")(tensor)
    layout = tensor.storage_offset(), tuple(tensor.shape), tensor.stride()
    kind = "parameter" if type(tensor) is torch.nn.Parameter else "tensor"
    grad = chain = None
    if tensor.grad_fn is None:
        grad = tensor.grad
    elif _is_a_view_of_a_leaf(tensor):
        return _revive_view, (tensor._base, *layout)
    else:
        kind, chain = "computed", autograd_graphs.chain_for(packer, tensor)
    flags = tensor.requires_grad, tensor.is_conj(), tensor.is_neg()
    hooks = hooks_of(tensor)
    arguments: Any = UNPACKING, tensor.untyped_storage(), tensor.dtype, layout, kind, flags
    if type(tensor) not in (torch.Tensor, torch.nn.Parameter):
        arguments += (type(tensor),)
    elif chain:
        arguments += (None, chain)
    if cast := autocast_cache.cast_of(tensor):
        saved = UNPACKING, (grad, hooks, dict(vars(tensor))), cast
        return _revive_tensor, arguments, saved, None, None, _set_state_and_cast
    state = (grad, hooks, dict(vars(tensor))) if grad is not None or hooks or vars(tensor) else None
    return _revive_tensor, arguments, state, None, None, _set_tensor_state


@stored("torch.tensor")
def _revive_tensor(
    unpacking: Unpacking,
    storage: Any,
    dtype: Any,
    layout: Any,
    kind: str,
    flags: Any,
    subclass: Any = None,
    chain: Any = None,
) -> Any:
    requires_grad, conjugate, negative = flags
    freed = not storage.nbytes()  # As FSDP leaves its gathered weights. `set_` would allocate.
    tensor = torch.empty(0, dtype=dtype, device=storage.device).set_(storage, *layout)
    if freed and storage.nbytes():
        storage.resize_(0)
    tensor = tensor.conj() if conjugate else tensor
    tensor = tensor._neg_view() if negative else tensor
    if id(subclass) in STORED and unpacking.purpose is Purpose.PULL:  # Ours are for a job.
        subclass = None
    if kind == "parameter":
        return torch.nn.Parameter(tensor, requires_grad)
    if kind != "computed":
        return torch.Tensor._make_subclass(subclass or torch.Tensor, tensor, requires_grad)
    if unpacking.on_host:
        vars(tensor)[COMPUTED] = True
    elif unpacking.purpose is not Purpose.PULL:
        tensor = chain.run(tensor) if chain else autograd_graphs.cut_off(tensor)
    return tensor.as_subclass(subclass) if subclass else tensor


@stored("torch.view")
def _revive_view(base: Any, offset: int, shape: Any, stride: Any) -> Any:
    with torch.enable_grad():
        return base.as_strided(shape, stride, offset)


@stored("torch.tensor-state")
def _set_tensor_state(tensor: Any, state: Any) -> None:
    grad, hooks, attributes = state
    if grad is not None:
        tensor.grad = grad
    for name, registered in hooks.items():
        setattr(tensor, name, registered)
    vars(tensor).update(attributes)


@stored("torch.tensor-state-and-cast")
def _set_state_and_cast(tensor: Any, saved: Any) -> None:
    unpacking, state, cast = saved
    _set_tensor_state(tensor, state)
    if unpacking.purpose is not Purpose.PULL and not unpacking.on_host:
        autocast_cache.put_back(tensor, cast)


def _set_gradient(tensor: Any, gradient: Any) -> None:
    """While it adds up gradients, FSDP gives a shard those of the whole, which torch would refuse."""
    if gradient is None or (gradient.shape, gradient.dtype) == (tensor.shape, tensor.dtype):
        tensor.grad = gradient
    else:
        own, tensor.data = tensor.data, gradient
        tensor.grad, tensor.data = gradient, own


def _in_place(tensor: Any) -> rng.Stream | None:
    is_paged = vars(tensor).get("is_paged")  # It looks like the host's memory, but is not.

    def get() -> Any:
        data = (
            torch.Tensor._make_subclass(torch.Tensor, tensor)
            if is_dense(tensor)
            else tensor.detach()
        )
        return (
            data.clone() if is_paged else data,
            tensor.grad,
            tensor.requires_grad,
            hooks_of(tensor),
            *filter(None, [is_dense(tensor) and autocast_cache.cast_of(tensor)]),
        )

    def put(saved: Any) -> None:
        data, grad, requires_grad, hooks, *casts = saved
        if is_paged:
            tensor.copy_(data)
        else:  # Not a copy, so that it shares its memory with what it did, such as a `state_dict()`.
            tensor.data = data
        _set_gradient(tensor, grad)
        tensor.requires_grad = requires_grad
        _set_tensor_state(tensor, (None, hooks, {}))
        for cast in casts if autocast_state.depth(torch) else ():  # A pull is in no such block.
            autocast_cache.put_back(tensor, cast)

    plain = tensor.is_leaf and not (tensor.is_inference() or torch.nn.parameter.is_lazy(tensor))
    return rng.Stream(get, put) if plain else None


IN_PLACE[torch.Tensor] = _in_place


def _own_memory(tensor: Any) -> Any:
    """A tensor's storage, unless NumPy or a file has lent it, in which case it may be read-only."""
    storage = tensor.untyped_storage() if is_dense(tensor) else None
    return storage if storage is not None and storage.resizable() else None


MEMORY[torch.Tensor] = _own_memory


def _in_order(tensor: Any) -> Any:
    plain = torch.Tensor._make_subclass(torch.Tensor, tensor)
    return plain.resolve_conj().resolve_neg().contiguous()


@content_of(torch.Tensor)
def _content(tensor: Any) -> Any:
    if not _is_plain(tensor):
        return None
    host = _in_order(tensor).cpu()
    size = host.numel() * host.element_size()
    data = view_of(host.data_ptr(), size, host) if size else b""
    return tuple(tensor.shape), str(tensor.dtype), tensor.requires_grad, data


def _summary(tensor: Any) -> Any:
    if not _is_plain(tensor) or tensor.numel() * tensor.element_size() < OWN_PART:
        return None
    data = _in_order(tensor).reshape(-1).view(torch.uint8)
    data = data.clone() if data.storage_offset() % 4 else data
    (sums,) = sums_of([data if data.is_cuda else data.cpu()])
    return tuple(tensor.shape), str(tensor.dtype), tensor.requires_grad, sums


SUMMARIES[torch.Tensor] = _summary
SUMMARIES[torch.UntypedStorage] = lambda storage: _summary(bytes_of(storage))


@content_of(torch.UntypedStorage)
def _storage_content(storage: Any) -> Any:
    return _content(bytes_of(storage))


@reduces(torch.optim.Optimizer)
def _optimizer(packer: Packer, optimizer: Any) -> Any:
    # Its own `__getstate__` drops hooks, and whatever a subclass such as LBFGS keeps.
    return *by_attributes(optimizer)[:3], None, None, _set_attributes


@stored("torch.optimizer-state")
def _set_attributes(optimizer: Any, attributes: dict[str, Any]) -> None:
    vars(optimizer).update(attributes)
    if "defaults" in attributes:  # Not a wrapper that only passes for an optimizer.
        optimizer._patch_step_function()  # What runs its hooks, as the constructor would.


@content_of(torch.optim.Optimizer)
def _optimizer_content(optimizer: Any) -> Any:
    return optimizer.param_groups, dict(optimizer.state)


@reduces(torch.Generator)
def _generator(packer: Packer, generator: Any) -> Any:
    if generator is torch.default_generator:
        return by_reference(packer, generator, "torch", "default_generator")
    stream = rng.stream_of(generator)
    return (_revive_generator, (str(generator.device), stream.get())) if stream else None


@stored("torch.generator")
def _revive_generator(device: str, state: bytes) -> Any:
    generator = torch.Generator(device_names.present(device))
    if generator.device.type == torch.device(device).type:
        generator.set_state(torch.frombuffer(bytearray(state), dtype=torch.uint8))
    else:
        generator.manual_seed(rng.seed_from(state))
    return generator


@reduces(torch.inference_mode)
def _inference_mode(packer: Packer, mode: Any) -> Any:
    return torch.inference_mode, (mode.mode,)


def _grad_mode_decorator(function: FunctionType) -> Any:
    """Sees through `@torch.no_grad()` and its kin."""
    cells = closure_of(function)
    if function.__code__.co_name == "decorate_context" and set(cells) == {"ctx_factory", "func"}:
        return cells["func"].cell_contents, cells["ctx_factory"].cell_contents
    return None


def install() -> None:
    frames.UNWRAPPERS.append(_grad_mode_decorator)
    backward_order.install()
    save = torch.save

    @functools.wraps(save)
    def save_to_own_file(obj: Any, f: Any, *args: Any, **keywords: Any) -> None:
        # torch opens the file from C++, where a repeated set-up's writes are not diverted.
        if isinstance(f, (str, os.PathLike)) and append_tracking.diverting:
            with open(f, "wb") as file:
                f = file.name
        save(obj, f, *args, **keywords)

    torch.save = torch.serialization.save = save_to_own_file
