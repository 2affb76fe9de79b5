"""Process groups and `DistributedDataParallel`, which are made again around the saved state."""

from __future__ import annotations

import contextlib
import functools
import sys
from typing import Any

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

from ...state.packing import UNPACKING, Packer
from ...state.reducers import Missing
from ...state.registry import EARLY, IN_PLACE, VETOES, UnsaveableError, content_of, reduces, stored
from ...state.rng import Stream
from ...state.unpacking import Purpose, Unpacking
from ..patching import replaced, wrap

_calls: list[tuple[str, Any, Any]] = []  # Those that have made the groups that exist.
_depth = 0


def _noted(name: str, real: Any, *args: Any, **keywords: Any) -> Any:
    global _depth
    _depth += 1
    try:
        result = real(*args, **keywords)
    finally:
        _depth -= 1
    if not dist.is_initialized():
        _calls.clear()
    elif not _depth:
        _calls.append((name, args, keywords))
    return result


def _make_groups(calls: list[tuple[str, Any, Any]]) -> None:
    for name, args, keywords in calls[len(_calls) :]:
        getattr(dist, name)(*args, **keywords)


@reduces(getattr(dist, "ProcessGroup", Missing))
def _group(packer: Packer, group: Any) -> Any:
    return _find_group, (UNPACKING, group.group_name)


@stored("distributed.group")
def _find_group(unpacking: Unpacking, name: str) -> Any:
    if unpacking.purpose is Purpose.PULL or not dist.is_initialized():
        return Missing("torch.ProcessGroup")
    return dist.distributed_c10d._resolve_process_group(name)


def _buckets(model: Any) -> list[list[int]] | None:
    """A DDP model's gradient buckets, if they matter: with over two ranks they order the sums."""
    if not (dist.is_initialized() and dist.get_world_size() > 2 and model._has_rebuilt_buckets):
        return None
    if "_preempt_buckets" not in vars(model):
        numbers = {id(p): n for n, p in enumerate(model._build_params_for_reducer()[0])}
        buckets = model.reducer._get_zeros_like_grad_buckets()
        model._preempt_buckets = [[numbers[id(p)] for p in b.parameters()] for b in buckets]
    return model._preempt_buckets


def _build(model: Any, buckets: list[list[int]] | None) -> None:
    with contextlib.ExitStack() as stack:
        if buckets:
            layout = buckets[::-1], [model.bucket_bytes_cap] * len(buckets)
            chooser = "_compute_bucket_assignment_by_size"
            stack.enter_context(replaced(dist, chooser, lambda *_, **__: layout))
        group, hooks = model.process_group, list(model._comm_hooks)
        with replaced(
            sys.modules[type(model).__setstate__.__module__], "_get_default_group", lambda _: group
        ):
            model.__setstate__(dict(vars(model)))
    model._comm_hooks.clear()
    for hook, state in hooks:
        model.register_comm_hook(state, hook)


@reduces(DistributedDataParallel)
def _parallel(packer: Packer, model: Any) -> Any:
    packer.note("parallel", model)
    attributes = {k: v for k, v in vars(model).items() if k not in ("reducer", "logger")}
    saved = UNPACKING, attributes, None if packer.packing.trial else _buckets(model)
    return _blank, (UNPACKING, type(model)), saved, None, None, _wrap_again


@stored("distributed.blank")
def _blank(unpacking: Unpacking, kind: Any) -> Any:
    alone = unpacking.purpose is Purpose.PULL or not dist.is_initialized()
    return object.__new__(torch.nn.DataParallel if alone else kind)


@stored("distributed.parallel")
def _wrap_again(model: Any, saved: tuple[Unpacking, dict[str, Any], Any]) -> None:
    unpacking, attributes, buckets = saved
    if isinstance(model, DistributedDataParallel):
        vars(model).update(attributes)
        unpacking.later(functools.partial(_build, model, buckets))
    else:  # With no devices, this only passes calls on to its `module`.
        torch.nn.Module.__init__(model)
        model.module, model.device_ids = attributes["_modules"]["module"], []
        model.training = attributes["training"]
        model.require_forward_param_sync = attributes.get("require_forward_param_sync", True)


@content_of(DistributedDataParallel)
def _content(model: Any) -> Any:
    return (model.module,)


def _rebuild(model: Any, buckets: list[list[int]] | None) -> None:
    if buckets:
        model._remove_autograd_hooks()
        _build(model, buckets)


def _refuse_unsettled(model: Any) -> None:
    rebuilds = model.static_graph or not model.find_unused_parameters
    many = dist.is_initialized() and dist.get_world_size() > 2
    if many and rebuilds and model._lazy_init_ran and not model._has_rebuilt_buckets:
        raise UnsaveableError(
            "holds a DDP model that is yet to sort its gradients into buckets",
            ready=lambda: bool(model._has_rebuilt_buckets),
        )


def _settled_buckets(model: Any) -> Any:
    _refuse_unsettled(model)
    return _buckets(model)


def _veto(packer: Packer) -> None:
    for model in packer.found.get("parallel", ()):
        _refuse_unsettled(model)


def install() -> None:
    if not dist.is_available():
        return
    VETOES.append(_veto)
    IN_PLACE[DistributedDataParallel] = lambda model: Stream(
        functools.partial(_settled_buckets, model), functools.partial(_rebuild, model)
    )
    EARLY["groups"] = lambda: list(_calls), _make_groups
    for name in ("init_process_group", "new_group", "destroy_process_group"):
        real = getattr(dist, name)
        wrap(dist.distributed_c10d, name, functools.partial(_noted, name))
        for module in ("torch.distributed", "torch.distributed.device_mesh"):
            if getattr(sys.modules.get(module), name, None) is real:
                setattr(sys.modules[module], name, getattr(dist.distributed_c10d, name))
