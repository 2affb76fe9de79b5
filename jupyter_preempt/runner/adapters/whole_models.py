"""Finds the models among a job's results, so that sharded ones can be replaced by their state dicts."""

from __future__ import annotations

from typing import Any

import torch


def places_of_models(variables: dict[str, Any]) -> list[tuple[dict[str, Any], str]]:
    """Each is a dict and a key: of a variable, or of a trainer's attribute. In every rank's order."""
    places = []
    for name, value in sorted(variables.items()):
        is_a_trainer = any(base.__name__ == "Trainer" for base in type(value).__mro__)
        holder, key = (vars(value), "model") if is_a_trainer else (variables, name)
        if isinstance(holder.get(key), torch.nn.Module):
            places.append((holder, key))
    return places
