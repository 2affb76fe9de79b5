"""Adapts DeepSpeed. Its engine is saved only inside a trainer, which makes another on a resume."""

from __future__ import annotations

import functools
import weakref
from typing import Any, NoReturn

import deepspeed

from ..checkpointing import attempt
from ..state.packing import Packer
from ..state.reducers import Missing
from ..state.registry import COLLECTORS, EARLY, VETOES, UnsaveableError, reduces
from . import exactness
from .patching import wrap
from .whole_models import places_of_models

_trained: weakref.WeakSet[Any] = weakref.WeakSet()  # Engines, and each module in one.


@reduces(deepspeed.DeepSpeedEngine, deepspeed.DeepSpeedOptimizer)
def _engine(packer: Packer, engine: Any) -> NoReturn:
    raise UnsaveableError("is a DeepSpeed engine, or its optimizer")


def _start(real: Any, engine: Any, *args: Any, **keywords: Any) -> None:
    real(engine, *args, **keywords)
    _trained.update(engine.modules())
    job, optimizer = attempt.of_this_process(), getattr(engine, "basic_optimizer", None)
    if job and type(optimizer).__name__.startswith("DeepSpeedCPU"):
        job.warn(exactness.DEEPSPEED_ON_THE_CPU)
    offloads = engine.zero_offload_optimizer(), engine.zero_offload_param()
    if any(getattr(offload, "device", None) == "nvme" for offload in offloads):
        VETOES.append(_refuse)


def _refuse(packer: Packer) -> NoReturn:
    raise UnsaveableError("DeepSpeed has state on NVMe, out of a checkpoint's sight")


def _whole(model: Any) -> dict[str, Any]:
    """Gather a model's state dict on rank 0, a parameter at a time: ZeRO 3 leaves no room for all."""
    model = model.module if isinstance(model, deepspeed.DeepSpeedEngine) else model
    copies: dict[int, Any] = {}
    state = model.state_dict(keep_vars=True)
    for name, tensor in state.items():
        if id(tensor) not in copies:
            with deepspeed.zero.GatheredParameters([tensor]):
                is_kept = deepspeed.comm.get_rank() == 0
                copies[id(tensor)] = tensor.detach().to("cpu", copy=True) if is_kept else None
        state[name] = copies[id(tensor)]
    return dict(state)


def _gather_zero_models(variables: dict[str, Any]) -> None:
    """Replace each model that DeepSpeed has trained, among a job's results, by its state dict."""
    found: dict[Any, dict[str, Any]] = {}
    places = places_of_models(variables)
    named = [holder[key] for holder, key in places if holder is variables]
    for holder, key in places:
        if (model := holder[key]) not in _trained:
            continue
        if holder is variables or model not in named:
            holder[key] = found[model] = found.get(model) or _whole(model)
        else:  # Were it shared with the trainer, pulling it would need DeepSpeed installed.
            holder[key] = Missing("second copy of the model")


def install() -> None:
    wrap(deepspeed.DeepSpeedEngine, "__init__", _start)
    COLLECTORS.append(_gather_zero_models)
    # ZeRO 3 numbers each parameter, and a new one must not get the number of one that is restored.
    numbering = deepspeed.zero.Init
    EARLY["deepspeed"] = (
        lambda: numbering.param_id,
        functools.partial(setattr, numbering, "param_id"),
    )
