"""Finds the models among a job's results, so that sharded ones can be replaced by their state dicts."""

from __future__ import annotations

from typing import Any

import torch


def places_of_models(variables: dict[str, Any]) -> list[tuple[dict[str, Any], str]]:
    """Find the models in variables and trainers, as a dict and a key each, in a fixed order."""
    places = []
    for name, value in sorted(variables.items()):
        is_a_trainer = any(base.__name__ == "Trainer" for base in type(value).__mro__)
        holder, key = (vars(value), "model") if is_a_trainer else (variables, name)
        if isinstance(holder.get(key), torch.nn.Module):
            places.append((holder, key))
    return places
