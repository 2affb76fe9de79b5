"""Saves the graph of a small function of one parameter, such as `alpha = log_alpha.exp()`.

A step may leave such a tensor for the next one's `backward`, so that no moment is free of graphs. If
the graph is a chain of operations with one input each, a resume runs them again. A chain counts only
if a trial run gives the same nodes, which have saved the same values.
"""

from __future__ import annotations

import contextlib
import re
from typing import Any, NamedTuple

import torch

from ...state.registry import stored

_LONGEST = 8
_MOST_ELEMENTS = 1 << 22

Operation = tuple[str, str, dict[str, Any]]  # The name in ATen, the overload and the settings.


@stored("torch.chain")
class Chain(NamedTuple):
    """The operations that lead from a leaf to a tensor."""

    leaf: Any
    start: Any  # The leaf's value. A resume may fill the leaf itself only later.
    operations: list[Operation]

    def run(self, value: Any) -> Any:
        """A tensor in the memory of `value`, whose gradient reaches the leaf as the saved one's did."""
        with torch.inference_mode(False), torch.enable_grad():
            tensor = self.leaf.clone()
            tensor.data.copy_(self.start)
            for operation in self.operations:
                tensor = _apply(operation, tensor, value.device)
        tensor.data = value
        return tensor


def _saved_fields(node: Any) -> dict[str, Any]:
    """What a node keeps for `backward`. Raises RuntimeError if that is freed or out of date."""
    names = (name for name in dir(node) if name.startswith("_saved_"))
    return {name.removeprefix("_saved_"): getattr(node, name) for name in names}


def _apply(operation: Operation, tensor: Any, device: Any) -> Any:
    """`device` is that of the chain's end. A node of a copy does not say where that went."""
    name, overload, settings = operation
    settings = {**settings, "device": device} if name == "_to_copy" else settings
    return getattr(getattr(torch.ops.aten, name), overload)(tensor, **settings)


def _as_a_setting(value: Any) -> Any:
    if isinstance(value, torch.Tensor):
        return value.item()  # A number in an expression is kept as a tensor.
    if isinstance(value, tuple):
        return [_as_a_setting(item) for item in value]
    # A negative dimension is given as an unsigned number.
    return value - (1 << 64) if type(value) is int and value >= 1 << 63 else value


def _is_same(one: Any, other: Any) -> bool:
    if isinstance(one, torch.Tensor) and isinstance(other, torch.Tensor):
        return one.dtype is other.dtype and torch.equal(one, other)
    return type(one) is type(other) and bool(one == other)


def _from_the_output(name: str, node: Any) -> dict[str, Any]:
    """The settings of a copy or a view, which its node does not keep."""
    if name == "_to_copy":
        return {"dtype": node._input_metadata[0].dtype}
    return {"size": list(node._input_metadata[0].shape)} if name == "view" else {}


def _repeat(node: Any, tensor: Any, device: Any) -> tuple[Operation, Any]:
    """Find the operation that makes a node like this from `tensor`. Returns its result too."""
    words = re.findall(r"[A-Z][a-z\d]*", node.name().rpartition("Backward")[0])
    name, fields = "_".join(words).lower(), _saved_fields(node)
    name = "_to_copy" if name == "to_copy" else name
    overloads = getattr(torch.ops.aten, name)
    for overload in overloads.overloads():
        function = getattr(overloads, overload)
        if function._schema.is_mutable or torch.Tag.nondeterministic_seeded in function.tags:
            continue
        with contextlib.suppress(RuntimeError, TypeError):  # It takes other arguments.
            wanted = fields.keys() & {one.name for one in function._schema.arguments[1:]}
            settings = {key: _as_a_setting(fields[key]) for key in sorted(wanted)}
            operation = name, overload, _from_the_output(name, node) or settings
            result = _apply(operation, tensor, device)
            made = getattr(result, "grad_fn", None)
            if type(made) is type(node) and all(
                _is_same(value, fields[key]) for key, value in _saved_fields(made).items()
            ):
                return operation, result
    raise RuntimeError(f"{name} cannot be repeated")


def _path_to_the_leaf(node: Any) -> list[Any] | None:
    """The nodes from this one to a leaf's own, if the way is short and has no fork."""
    path = [node]
    while not hasattr(path[-1], "variable"):
        first, *others = (child for child, _ in path[-1].next_functions)
        if first is None or any(others) or len(path) > _LONGEST:
            return None
        path.append(first)
    return path


def chain_of(tensor: Any) -> Chain | None:
    """How to compute a tensor and its graph again, if that is possible."""
    with contextlib.suppress(RuntimeError, AttributeError, ValueError):
        path = _path_to_the_leaf(tensor.grad_fn)
        leaf: Any = path.pop().variable if path else None
        is_plain = type(leaf) in (torch.Tensor, torch.nn.Parameter) and type(tensor) is torch.Tensor
        if path and is_plain and leaf.requires_grad and leaf.numel() <= _MOST_ELEMENTS:
            operations = []
            with torch.inference_mode(False), torch.enable_grad():
                result = leaf.detach().clone().requires_grad_()
                for node in reversed(path):
                    operation, result = _repeat(node, result, tensor.device)
                    operations.append(operation)
            if _is_same(result, tensor):
                return Chain(leaf, leaf.detach().clone(), operations)
    return None
