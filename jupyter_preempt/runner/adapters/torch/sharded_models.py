"""Adapts FSDP. Each rank saves its own shards, and the results are gathered whole on rank 0."""

from __future__ import annotations

import functools
import sys
import weakref
from typing import Any, NoReturn

import torch
import torch.distributed as dist
from torch.distributed import _composable_state, fsdp
from torch.distributed.tensor import DTensor

from ...state.packing import Packer
from ...state.registry import COLLECTORS, UnsaveableError, content_of, reduces, stored
from ..fsdp_states import reshard_all
from ..patching import wrap
from ..whole_models import places_of_models
from . import cuda_objects
from .resharding import corner_of

_WRAPPED = ("_fsdp_wrapped_module", "_checkpoint_wrapped_module", "_orig_mod")
_fsdp1_wrappers: list[weakref.ref[Any]] = []  # Each FullyShardedDataParallel, the inner ones first.


def _is_sharded(value: Any) -> bool:
    return isinstance(value, torch.nn.Module) and any(
        isinstance(parameter, DTensor) for parameter in value.parameters()
    )


def _refuse_as_a_result(packer: Packer) -> None:
    if packer.packing.lenient:
        raise UnsaveableError("is one rank's shard")


@reduces(fsdp.FullyShardedDataParallel)
def _fsdp1(packer: Packer, model: Any) -> NoReturn:
    raise UnsaveableError("is a FullyShardedDataParallel model")


@reduces(fsdp.FSDPModule)
def _module(packer: Packer, module: Any) -> Any:
    _refuse_as_a_result(packer)
    plain = next(kind for kind in type(module).__bases__ if not issubclass(kind, fsdp.FSDPModule))
    state = _composable_state._get_module_state(module)
    return _blank, (plain,), (dict(vars(module)), state), None, None, _shard_again


@stored("sharded.blank")
def _blank(plain: type) -> Any:
    return object.__new__(type(f"FSDP{plain.__name__}", (fsdp.FSDPModule, plain), {}))


@stored("sharded.module")
def _shard_again(module: Any, saved: tuple[dict[str, Any], Any]) -> None:
    attributes, state = saved
    # These two keys are made up anew in each process.
    contract = sys.modules["torch.distributed._composable.contract"]
    for old in [name for name in attributes if name.startswith("__composable_api_state_key")]:
        by_name = all(isinstance(key, str) for key in attributes[old])
        attributes[contract.REGISTRY_KEY if by_name else contract.STATE_KEY] = attributes.pop(old)
    vars(module).update(attributes)
    _composable_state._module_state_mapping[module] = weakref.ref(state)


@reduces(DTensor)
def _shard(packer: Packer, tensor: Any) -> Any:
    _refuse_as_a_result(packer)
    extent = tuple(tensor.shape), corner_of(tensor)  # For a resume with other ranks.
    arguments = tensor._local_tensor, tensor._spec, tensor.requires_grad, *extent
    state = tensor.grad if tensor.is_leaf else None, dict(vars(tensor))
    return _revive_shard, arguments, state, None, None, _set_shard_state


@content_of(DTensor)
def _local(tensor: Any) -> Any:
    return (tensor._local_tensor,)


@stored("sharded.tensor")
def _revive_shard(local: Any, spec: Any, requires_grad: bool, *extent: Any) -> Any:
    return DTensor(local, spec, requires_grad=requires_grad)


@stored("sharded.tensor-state")
def _set_shard_state(tensor: Any, state: tuple[Any, dict[str, Any]]) -> None:
    tensor.grad = state[0]
    vars(tensor).update(state[1])


stored("sharded.stream")(cuda_objects.stream_again)


def _gather_fsdp_models(variables: dict[str, Any]) -> None:
    """Replace sharded models and their optimizers, among a job's results, by whole state dicts."""
    reshard_all()
    places = places_of_models(variables)
    sharded = [holder[key] for holder, key in places if _is_sharded(holder[key])]
    wrappers = [one for reference in _fsdp1_wrappers if (one := reference()) is not None]
    if not ((sharded or wrappers) and dist.is_initialized()):
        return
    from torch.distributed.checkpoint import state_dict

    whole = state_dict.StateDictOptions(full_state_dict=True, cpu_offload=True)
    of_a_model = functools.cache(lambda m: state_dict.get_model_state_dict(m, options=whole))
    for name, optimizer in sorted(variables.items()):
        if isinstance(optimizer, torch.optim.Optimizer) and (owner := _owner(optimizer, sharded)):
            variables[name] = state_dict.get_optimizer_state_dict(owner, optimizer, options=whole)
    for holder, key in places:
        if holder[key] in sharded:
            holder[key] = of_a_model(holder[key])
        elif found := _place_in(holder[key], wrappers):
            root, prefix = found
            holder[key] = _keys_under(prefix, of_a_model(root))


def _owner(optimizer: Any, models: list[Any]) -> Any:
    """The first of these models that has all of the optimizer's parameters, or None."""
    trained = {id(p) for group in optimizer.param_groups for p in group["params"]}
    return next((m for m in models if trained <= set(map(id, m.parameters()))), None)


def _keys_under(prefix: str, state: dict[str, Any]) -> dict[str, Any]:
    return {name[len(prefix) :]: part for name, part in state.items() if name.startswith(prefix)}


def _place_in(model: Any, wrappers: list[Any]) -> tuple[Any, str] | None:
    """The outermost `FullyShardedDataParallel` that has it, and how its keys begin in that."""
    for wrapper in reversed(wrappers):
        for path, module in wrapper.named_modules():
            if module is model:
                names = [name for name in path.split(".") if name and name not in _WRAPPED]
                return wrapper, "".join(f"{name}." for name in names)
    return None


def _wrap(real: Any, wrapper: Any, *args: Any, **keywords: Any) -> None:
    real(wrapper, *args, **keywords)
    _fsdp1_wrappers.append(weakref.ref(wrapper))


def _destroy(real: Any, *args: Any, **keywords: Any) -> None:
    has_wrappers = any(reference() is not None for reference in _fsdp1_wrappers)
    if not (has_wrappers or any(map(_is_sharded, list(_composable_state._module_state_mapping)))):
        real(*args, **keywords)  # Otherwise the group is still needed, to gather the results.


def install() -> None:
    COLLECTORS.append(_gather_fsdp_models)
    wrap(fsdp.FullyShardedDataParallel, "__init__", _wrap)
    wrap(dist, "destroy_process_group", _destroy)
