"""Gets and sets the state of torch's autocast, whose block may have been entered with no `with`."""

from __future__ import annotations

from typing import Any

OFF = {"cpu": (False, "bfloat16"), "cuda": (False, "float16"), "cache": True, "depth": 0}
_DEVICES = ("cpu", "cuda")


def depth(torch: Any) -> int:
    """How many blocks are open in this thread."""
    torch.autocast_increment_nesting()
    return int(torch.autocast_decrement_nesting())


def capture(torch: Any) -> dict[str, Any]:
    """Plain values. There are none before torch 2.4, which has other functions for this."""
    if not hasattr(torch, "get_autocast_dtype"):
        return {}
    state: dict[str, Any] = {"cache": torch.is_autocast_cache_enabled(), "depth": depth(torch)}
    for device in _DEVICES:
        dtype = str(torch.get_autocast_dtype(device)).removeprefix("torch.")
        state[device] = torch.is_autocast_enabled(device), dtype
    return state


def restore(torch: Any, state: dict[str, Any]) -> None:
    """Call it once the `with` blocks have been entered again, which then changes nothing."""
    if not (state and hasattr(torch, "get_autocast_dtype")):
        return
    for device in _DEVICES:
        is_on, dtype = state[device]
        torch.set_autocast_enabled(device, is_on)
        torch.set_autocast_dtype(device, getattr(torch, dtype))
    torch.set_autocast_cache_enabled(state["cache"])
    for _ in range(state["depth"] - depth(torch)):
        torch.autocast_increment_nesting()
    for _ in range(depth(torch) - state["depth"]):
        torch.autocast_decrement_nesting()
