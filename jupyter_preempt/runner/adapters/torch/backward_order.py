"""Keeps the order in which a GPU adds up second-order gradients, as for a gradient penalty.

autograd runs the node with the highest number first, and each thread numbers its nodes by itself. With
`create_graph`, a GPU's own thread makes some of the nodes. So the order of the sums, and with it their
last bits, follows how far the main thread's count is ahead of that thread's: its *lead*.
"""

from __future__ import annotations

import contextlib
import threading
from collections.abc import Callable
from typing import Any

import torch

from ..patching import wrap
from .device_memory import is_capturing

# A count can only be raised by making nodes. A larger lead gives the same order until it is used up.
_LARGEST_LEAD = 2_000_000
_has_made_a_graph = False


def install() -> None:
    """Notice when a backward pass makes a graph, also inside a library."""

    def noting(real: Any, *given: Any, **options: Any) -> Any:
        global _has_made_a_graph
        is_a_backward = real.__name__ == "backward"  # `Tensor.backward` passes it by position.
        _has_made_a_graph |= bool(options.get("create_graph", is_a_backward and any(given[3:4])))
        return real(*given, **options)

    wrap(torch.autograd, "grad", noting)
    wrap(torch.autograd, "backward", noting)


def count() -> int:
    """How many nodes this thread has made."""
    return int(torch.autograd._get_sequence_nr())


def capture(is_expected: bool) -> int | None:
    """The lead, if it matters. `is_expected` says that the job may come to make such a graph."""
    if not (is_expected or _has_made_a_graph) or not torch.cuda.is_initialized() or is_capturing():
        return None
    return _lead()


def restore(lead: int) -> None:
    """Give the main thread this lead."""
    global _has_made_a_graph
    _has_made_a_graph = True
    if not torch.cuda.is_available():
        return
    lacking = max(-_LARGEST_LEAD, min(lead, _LARGEST_LEAD)) - _lead()
    if lacking >= 0:
        _make_nodes(lacking)
    else:
        _in_the_gpus_thread(lambda: _make_nodes(-lacking))


def catch_up_with(nodes: int) -> None:
    """Count the nodes that the kernel has made, as a run of the whole notebook would have."""
    if torch.cuda.is_available():
        _make_nodes(min(nodes, _LARGEST_LEAD) - count())


def _lead() -> int:
    return count() - (_in_the_gpus_thread(count) if torch.cuda.is_initialized() else 0)


def _make_nodes(number: int) -> None:
    with torch.inference_mode(False), torch.enable_grad():
        leaf = torch.zeros((), device="cpu", requires_grad=True)
        for _ in range(number):
            leaf.neg()


def _in_the_gpus_thread(action: Callable[[], Any]) -> Any:
    """Run it in a hook of a backward pass. A thread of our own makes that pass, so no count changes."""
    results: list[Any] = []
    device = torch.cuda.current_device()

    def pass_backwards() -> None:
        with contextlib.suppress(torch.cuda.OutOfMemoryError):  # The checkpoint matters more.
            leaf = torch.zeros((), device=torch.device("cuda", device), requires_grad=True)
            result = leaf.neg()
            result.register_hook(lambda gradient: results.append(action()))
            torch.autograd.grad(result, leaf)

    thread = threading.Thread(target=pass_backwards, daemon=True)
    thread.start()
    thread.join()
    return results[0] if results else 0
