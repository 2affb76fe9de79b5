"""Brings the models of `fully_shard` into the state in which their parameters are the shards."""

from __future__ import annotations

import sys


def reshard_all() -> None:
    """A forward pass with no backward pass, as in an evaluation, leaves a root's weights gathered.

    It would go on using those after its shards have been filled. Call between two steps only.
    """
    states = sys.modules.get("torch.distributed._composable_state")
    for module in list(getattr(states, "_module_state_mapping", ())):
        if hasattr(type(module), "_get_fsdp_state"):
            module.reshard()
