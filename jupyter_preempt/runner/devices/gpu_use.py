"""Watches a job's first training steps, so that it does not waste its GPU in silence."""

from __future__ import annotations

import contextlib
import sys
import weakref
from collections.abc import Iterable, Iterator
from typing import Any

import torch
from torch.optim.optimizer import register_optimizer_step_pre_hook

from ...formats.errors import PreemptError
from ..adapters.patching import wrap
from ..adapters.torch import autograd_graphs
from ..checkpointing import attempt
from ..rewrite.sources import SOURCES, where
from . import outline, placement
from .parts import is_a

_checked: weakref.WeakSet[Any] = weakref.WeakSet()
_expected: dict[int, tuple[weakref.ref[Any], str, str]] = {}
_left_over: list[Any] = []
_has_backpropagated = False


@contextlib.contextmanager
def unchecked() -> Iterator[None]:
    """A backward pass in this block is not the job's training."""
    global _has_backpropagated
    before, _has_backpropagated = _has_backpropagated, True
    try:
        yield
    finally:
        _has_backpropagated = before


def trained_in(value: Any) -> list[Any]:
    """The tensors in a value that an optimizer could train."""
    if is_a(value, torch.nn.Module):
        return list(value.parameters())
    found = outline.near(value, 20_000)
    return [part for part in found if is_a(part, torch.Tensor) and placement.is_trained(part)]


def updates(optimizer: Any, model: Any) -> bool:
    """Whether the optimizer holds any of the model's parameters."""
    held = {id(part) for group in optimizer.param_groups for part in group["params"]}
    return not held.isdisjoint(map(id, trained_in(model)))


def expect_on_a_gpu(name: str, value: Any, place: str) -> None:
    """Make it an error to train `value` on the CPU: the skipped statement at `place` may move it."""
    _expected.update({id(part): (weakref.ref(part), name, place) for part in trained_in(value)})


def note_left_over(values: Iterable[Any]) -> None:
    """These values come from the set-up. Their graphs are idle unless the training uses them."""
    tensors = (part for value in values for part in outline.near(value, 300))
    _left_over.extend(t.grad_fn for t in tensors if type(t) is torch.Tensor and t.grad_fn)


def _leaves_under(root: Any) -> Iterator[Any]:
    waiting, seen = [root], {root}
    while waiting:
        node = waiting.pop()
        if hasattr(node, "variable"):
            yield node.variable
        for child, _ in node.next_functions:
            if child is not None and child not in seen:
                seen.add(child)
                waiting.append(child)


def _users_line() -> str:
    frame: Any = sys._getframe()
    while frame:
        label = frame.f_code.co_filename
        is_a_cell = label.startswith("<") and not label.startswith(("<frozen", "<string", "<job"))
        if is_a_cell or label in SOURCES.modules or frame.f_globals.get("__name__") == "__main__":
            return where(label, frame.f_lineno)
        frame = frame.f_back
    return "its first backward pass"


def _check_the_device(loss: Any) -> None:
    job = attempt.of_this_process()
    leaves = list(_leaves_under(loss.grad_fn)) if getattr(loss, "grad_fn", None) else []
    if not job or not leaves or not all(leaf.is_cpu for leaf in [loss, *leaves]):
        return
    for leaf in leaves:
        if id(leaf) in _expected and _expected[id(leaf)][0]() is leaf:
            _, name, place = _expected[id(leaf)]
            raise PreemptError(
                f"`{name}` would train on the CPU at {_users_line()}. It gets to the GPU in {place}, "
                f"which trained it and is not repeated. Put `{name}.to('cuda')` at the top of the "
                "submitted cell."
            )
    if job.settings.gpus:
        job.warn(
            f"The job has a GPU, but trains on the CPU at {_users_line()}. Move the model and its "
            "data with `.to(device)`, or leave out --gpus."
        )


def _backward(real: Any, losses: Any, *args: Any, **keywords: Any) -> Any:
    global _has_backpropagated
    if not _has_backpropagated:
        _has_backpropagated = True
        while _left_over:
            autograd_graphs.mark_as_idle(_left_over.pop())
        _check_the_device(losses[0] if isinstance(losses, (list, tuple)) else losses)
    return real(losses, *args, **keywords)


def _before_a_step(optimizer: Any, args: Any, keywords: Any) -> None:
    if torch.compiler.is_compiling() or optimizer in _checked:
        return
    _checked.add(optimizer)
    if type(optimizer).__module__.startswith("torch.optim"):
        # It may have been trained with in the kernel, and its model have been moved by the cell.
        placement.follow_parameters(optimizer, lambda tensor, device, _: tensor.to(device))
    if job := attempt.of_this_process():
        job.optimizer_stepped()


def install() -> None:
    """Check the device at the first backward pass, and each optimizer at its first step."""
    wrap(torch.autograd, "backward", _backward)
    register_optimizer_step_pre_hook(_before_a_step)
