"""Saves what lives beside tensors on a GPU: AMP's loss scaler, streams, events and CUDA graphs."""

from __future__ import annotations

import collections
from types import FunctionType
from typing import Any

import torch
from torch.amp import grad_scaler

from ....formats.checkpoint_details import GRAPHS
from ...flow.scalars import PAUSES
from ...state import device_names
from ...state.definitions import FUNCTION_MAKERS
from ...state.packing import Packer
from ...state.reducers import Missing, by_attributes, by_the_objects
from ...state.registry import UnsaveableError, content_of, reduces, stored
from ..patching import wrap
from .device_memory import is_capturing

_NUMBER = "_preempt_number"
captured = 0


@reduces(grad_scaler.GradScaler)
def _scaler(packer: Packer, scaler: Any) -> Any:
    # Its own pickle drops the scale, and refuses between `unscale_` and `update`.
    attributes = dict(vars(scaler))
    states = by_the_objects(attributes.pop("_per_optimizer_states", {}))
    return *by_attributes(scaler)[:2], (attributes, states), None, None, _set_scaler


@stored("cuda.scaler")
def _set_scaler(scaler: Any, saved: tuple[dict[str, Any], list[tuple[Any, Any]]]) -> None:
    vars(scaler).update(saved[0])
    if scaler._enabled:
        scaler._per_optimizer_states = collections.defaultdict(
            grad_scaler._refresh_per_optimizer_state,
            {id(optimizer): state for optimizer, state in saved[1]},
        )


@content_of(grad_scaler.GradScaler)
def _scaler_content(scaler: Any) -> Any:
    return (scaler.state_dict(),)


@reduces(torch.Stream)
def _stream(packer: Packer, stream: Any) -> Any:
    is_default = stream.device.type == "cuda" and not stream.stream_id
    kind = None if is_default else type(stream)
    return stream_again, (kind, stream.device, getattr(stream, "priority", 0))


@stored("cuda.stream")
def stream_again(kind: Any, device: Any, priority: int) -> Any:
    device = device_names.present(device)
    if device.type == "cpu":
        return Missing("torch.Stream")
    return kind(device, priority=priority) if kind else torch.cuda.default_stream(device)


@reduces(torch.Event)
def _event(packer: Packer, event: Any) -> Any:
    return _event_again, (type(event),)


@stored("cuda.event")
def _event_again(kind: Any) -> Any:
    """Make an event that has happened, as the device was waited for at the checkpoint."""
    if not torch.cuda.is_available():
        return Missing("torch.Event")
    event = kind(enable_timing=True)
    event.record()
    return event


class SavedGraph(Missing):
    """Is loaded in place of a CUDA graph, which cannot be saved. A refit captures it again."""


stored("cuda.graph")(SavedGraph)


def _as_a_graph(packer: Packer, number: int) -> Any:
    if packer.packing.handles is None or packer.packing.lenient:
        raise UnsaveableError("is or holds a CUDA graph, which does not outlive its process")
    packer.note(GRAPHS, number)
    return SavedGraph, ("CUDA graph",)


@reduces(torch.cuda.CUDAGraph)
def _graph(packer: Packer, graph: Any) -> Any:
    if _NUMBER not in vars(graph) and packer.packing.handles is not None:
        return type(graph), ()  # It is yet to be captured.
    return _as_a_graph(packer, vars(graph).get(_NUMBER, 0))


def _graphed_callable(packer: Packer, function: FunctionType) -> Any:
    """Reduce what `make_graphed_callables` returns, or puts in place of a module's `forward`."""
    if function.__globals__ is not vars(torch.cuda.graphs):
        return None
    return _as_a_graph(packer, captured)


FUNCTION_MAKERS.append(_graphed_callable)


def _count(real: Any, graph: Any) -> None:
    global captured
    real(graph)
    captured += 1
    vars(graph)[_NUMBER] = captured


def install() -> None:
    wrap(torch.cuda.CUDAGraph, "capture_end", _count)
    PAUSES.append(is_capturing)
