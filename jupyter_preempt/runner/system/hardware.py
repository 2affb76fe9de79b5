"""The devices and ranks that a checkpoint was taken with, and whether this attempt's will do."""

from __future__ import annotations

import importlib
import os
import sys

from ...formats.checkpoint_details import HardwareDetails
from ...formats.checkpoints import Checkpoint
from ...formats.parallel import ranks_on_this_node

AS_BEFORE = "Resume the job with the --nodes, --gpus and --ranks that it had."


def describe(ranks: int) -> HardwareDetails:
    """The GPUs and ranks that this process has. torch must be loaded."""
    cuda = sys.modules["torch"].cuda
    count = cuda.device_count()
    used = [
        index for index in range(count) if cuda.is_initialized() and cuda.memory_reserved(index)
    ]
    return {"gpus": count, "used": used, "ranks": ranks, "ranks per node": ranks_on_this_node()}


def ranks_of(checkpoint: Checkpoint) -> int:
    """How many ranks saved a checkpoint."""
    return len(checkpoint.details.get("ranks", ())) + 1


def change_since(saved: HardwareDetails, ranks: int, wants_a_gpu: bool) -> str:
    """Say how this hardware differs from the `saved` one, if that needs a refit. Otherwise ""."""
    count = importlib.import_module("torch").cuda.device_count()
    if saved["ranks"] != ranks:
        return f"the number of processes was {saved['ranks']} and is {ranks}"
    if saved["ranks per node"] != ranks_on_this_node() and saved["gpus"]:
        return f"each node had {saved['ranks per node']} processes and has {ranks_on_this_node()}"
    has_lost = saved["gpus"] and max(saved["used"], default=0) >= count
    has_gained = count and not saved["gpus"] and wants_a_gpu
    return (
        f"the number of GPUs was {saved['gpus']} and is {count}" if has_lost or has_gained else ""
    )


def set_environment(changes: dict[str, str | None]) -> dict[str, str | None]:
    """Set environment variables, or remove those given as None. Returns the changes that undo it."""
    before = {name: os.environ.get(name) for name in changes}
    for name, value in changes.items():
        if value is None:
            os.environ.pop(name, None)
        else:
            os.environ[name] = value
    return before
