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
_idle_steps: weakref.WeakKeyDictionary[Any, int] = weakref.WeakKeyDictionary()
_lines_on_the_cpu: set[str] = set()  # The backward passes there have been looked at.
_is_checking = True
_has_backpropagated = False
_has_learned = False  # Some optimizer has found a gradient.
_IDLE_STEPS = 3


@contextlib.contextmanager
def unchecked() -> Iterator[None]:
    """A backward pass in this block is not the job's training."""
    global _is_checking
    before, _is_checking = _is_checking, False
    try:
        yield
    finally:
        _is_checking = before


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


def _check_the_device(losses: Any) -> None:
    """Look at the first backward pass of each line whose loss is on the CPU."""
    loss = losses[0] if isinstance(losses, (list, tuple)) and losses else losses
    job = attempt.of_this_process()
    if not (job and (job.settings.gpus or _expected) and torch.is_tensor(loss) and loss.is_cpu):
        return
    if _users_line() in _lines_on_the_cpu or loss.grad_fn is None:
        return
    _lines_on_the_cpu.add(_users_line())
    leaves = list(_leaves_under(loss.grad_fn))
    if not leaves or not all(leaf.is_cpu for leaf in leaves):
        return
    for leaf in leaves:
        if id(leaf) in _expected and _expected[id(leaf)][0]() is leaf:
            _, name, place = _expected[id(leaf)]
            raise PreemptError(
                f"`{name}` would train on the CPU at {_users_line()}. It gets to the GPU in {place}, "
                f"which trained it and is not repeated. Put `{name}.to('cuda')` at the top of the "
                "submitted cell."
            )
    # One number beside a model on the GPU, such as a temperature, wastes nothing.
    is_a_side_line = sum(leaf.numel() for leaf in leaves) == 1 and torch.cuda.is_initialized()
    if job.settings.gpus and not is_a_side_line:
        job.warn(
            f"The job has a GPU, but trains on the CPU at {_users_line()}. Move the model and its "
            "data with `.to(device)`, or leave out --gpus."
        )


def _backward(real: Any, *args: Any, **keywords: Any) -> Any:
    global _has_backpropagated
    if _is_checking:
        _has_backpropagated = True
        while _left_over:
            autograd_graphs.mark_as_idle(_left_over.pop())
        _check_the_device(args[0] if args else keywords.get("tensors"))
    return real(*args, **keywords)


def _grad(real: Any, *args: Any, **keywords: Any) -> Any:
    if _is_checking and not torch.compiler.is_compiling():
        _check_the_device(args[0] if args else keywords.get("outputs"))
    return real(*args, **keywords)


def _check_that_it_learns(optimizer: Any) -> None:
    """Warn if its first steps after a backward pass all find no gradient."""
    global _has_learned
    parameters = [part for group in optimizer.param_groups for part in group["params"]]
    _idle_steps[optimizer] += 1
    learns = any(part.grad is not None for part in parameters)
    _has_learned |= learns
    # While another part of the model learns, this one may be frozen on purpose.
    if learns or (_has_learned and not all(part.requires_grad for part in parameters)):
        del _idle_steps[optimizer]
    elif _idle_steps[optimizer] == _IDLE_STEPS and (job := attempt.of_this_process()):
        del _idle_steps[optimizer]
        job.warn(
            f"The optimizer at {_users_line()} finds no gradients, so it learns nothing. If its "
            "model has been made again or given new weights, such as a LoRA's, make the optimizer "
            "after that."
        )


def _before_a_step(optimizer: Any, args: Any, keywords: Any) -> None:
    if torch.compiler.is_compiling():
        return
    has_a_closure = any(map(callable, (*args[1:], *keywords.values())))
    if _idle_steps and optimizer in _idle_steps and _has_backpropagated and not has_a_closure:
        _check_that_it_learns(optimizer)
    if optimizer in _checked:
        return
    _checked.add(optimizer)
    if type(optimizer).__module__.startswith("torch.optim"):
        _idle_steps[optimizer] = 0
        # It may have been trained with in the kernel, and its model have been moved by the cell.
        placement.follow_parameters(optimizer, lambda tensor, device, _: tensor.to(device))
    if job := attempt.of_this_process():
        job.optimizer_stepped()


def install() -> None:
    """Check the device of backward passes, and each optimizer at its first steps."""
    wrap(torch.autograd, "backward", _backward)
    wrap(torch.autograd, "grad", _grad)
    register_optimizer_step_pre_hook(_before_a_step)
