"""Most autograd graphs cannot be saved, so a checkpoint waits for those that will still be used.

A loop that sums its losses and calls `backward` later has such graphs between iterations. A loss
that is only kept for printing has one too, and must not hold checkpoints up. The two are told apart
by watching what becomes of the graphs that one checkpoint found.
"""

from __future__ import annotations

import collections
import functools
from typing import Any, NoReturn

import torch

from ....formats.errors import PreemptError
from ...state.packing import Packer
from ...state.registry import VETOES, UnsaveableError
from .graph_chains import Chain, chain_of

_MARK = "_preempt_cut_off"
_IDLE = "preempt idle"


def chain_for(packer: Packer, tensor: Any) -> Chain | None:
    """How a resume can make a computed tensor's graph again. If it cannot, the graph is noted."""
    chain = chain_of(tensor) if packer.packing.backpropagates else None
    taken = packer.found.get("start of a chain", ())
    # With two chains from one leaf, the order in which their gradients are added could change.
    if chain and not any(chain.leaf is one for one in taken):
        packer.note("start of a chain", chain.leaf)
        return chain
    packer.note("graph", tensor)
    return None


class _CutOff(torch.autograd.Function):  # type: ignore[misc]
    """Gives a tensor a graph without reading its memory, which may be shared, or freed as by FSDP."""

    @staticmethod
    def forward(context: Any, leaf: Any, boxed: list[Any]) -> Any:
        return boxed[0].detach()

    @staticmethod
    def backward(context: Any, *gradients: Any) -> NoReturn:
        raise PreemptError(
            "backward() reached a tensor that was computed before the job was started or resumed, "
            "and its autograd graph could not be saved. Compute it in the iteration that calls "
            "backward(), or detach() it."
        )


def cut_off(tensor: Any) -> Any:
    """Make `tensor` look computed, with a graph that raises a clear error if `backward` reaches it."""
    leaf = torch.zeros((), device="cpu", requires_grad=True)
    setattr(leaf, _MARK, True)
    with torch.enable_grad():
        return _CutOff.apply(leaf, [tensor])  # In a list, autograd does not take it for an input.


def mark_as_idle(node: Any) -> None:
    """No checkpoint waits for this graph, unless a backward pass comes to it."""
    notes = node.metadata
    notes[_IDLE] = True
    node.register_prehook(lambda gradients: notes.update({_IDLE: False}))


@functools.cache
def _saved_fields(kind: type) -> list[str]:
    fields = [name.removeprefix("_raw") for name in dir(kind) if name.startswith("_raw_saved_")]
    return [name for name in fields if hasattr(kind, name)]


def _usable_nodes(root: Any, usable: set[Any]) -> set[Any]:
    """The nodes under `root`, or none if `backward` through them would fail anyway."""
    found, waiting = {root}, collections.deque([root])
    while waiting:
        node = waiting.popleft()
        try:
            for name in _saved_fields(node.__class__):
                getattr(node, name)
        except RuntimeError:  # Freed by a backward pass, or changed since by an optimizer.
            return set()
        if hasattr(getattr(node, "variable", None), _MARK):
            return set()
        for child, _ in node.next_functions:
            if child is not None and child not in found and child not in usable:
                found.add(child)
                waiting.append(child)
    return found


class _Veto:
    """Postpones a checkpoint while the state holds a graph that `backward` may still use."""

    def __init__(self) -> None:
        self._watched: list[Any] = []
        self._hooks: list[Any] = []
        self._used = False

    def __call__(self, packer: Packer) -> None:
        usable: set[Any] = set()
        graphs = packer.found.get("graph", ()) if packer.packing.backpropagates else ()
        graphs = [tensor for tensor in graphs if not tensor.grad_fn.metadata.get(_IDLE)]
        for tensor in graphs:
            usable |= _usable_nodes(tensor.grad_fn, usable)
        still_open = not self._used and any(node in usable for node in self._watched)
        if not still_open:
            dropped_unused = bool(self._watched) and not self._used
            self._watch(
                [] if dropped_unused else [t.grad_fn for t in graphs if t.grad_fn in usable]
            )
        if self._watched:
            raise UnsaveableError(
                "holds a tensor whose autograd graph is still needed", ready=lambda: self._used
            )

    def _watch(self, nodes: list[Any]) -> None:
        for hook in self._hooks:
            hook.remove()
        self._watched, self._used = nodes, False
        self._hooks = [node.register_prehook(self._on_backward) for node in nodes]

    def _on_backward(self, gradients: Any) -> None:
        self._used = True


VETOES.append(_Veto())
