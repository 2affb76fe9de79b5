"""What a bit-for-bit result depends on besides the job itself."""

from __future__ import annotations

import contextlib
import functools
import os
import platform
import re
import sys
from collections.abc import Mapping
from typing import Any

_LIBRARIES = (
    *("torch", "numpy", "scipy", "sklearn", "pandas", "jax", "tensorflow", "transformers"),
    *("accelerate", "peft", "lightning", "keras", "optax", "xgboost", "lightgbm"),
)
# What code finds out, wherever and however it asks about torch's devices.
DEVICES, CARD = "the set of devices", "the kind of GPU"
_ABOUT_DEVICES = re.compile(r"cuda|mps|xpu|gpu|device|accelerator|backend|bf16", re.IGNORECASE)


@functools.cache
def _processor() -> str:
    with contextlib.suppress(OSError), open("/proc/cpuinfo") as info:
        for line in info:
            if line.startswith("model name"):
                return line.partition(":")[2].strip()
    return platform.machine()


def describe() -> dict[str, Any]:
    found: dict[str, Any] = {"Python": platform.python_version(), "the processor": _processor()}
    for name in _LIBRARIES:
        if version := getattr(sys.modules.get(name), "__version__", None):
            found[name] = str(version)
    if torch := sys.modules.get("torch"):
        found["torch's thread count"] = torch.get_num_threads()
        if torch.cuda.is_initialized():
            found["the GPU"] = torch.cuda.get_device_name()
    return found


def devices() -> str:
    torch, ranks = sys.modules.get("torch"), os.environ.get("WORLD_SIZE", 1)
    apple = ", and Apple's" if torch and torch.backends.mps.is_available() else ""
    return f"{torch.cuda.device_count() if torch else 0} GPUs, {ranks} ranks{apple}"


def card() -> str:
    cuda = sys.modules["torch"].cuda
    return str(cuda.get_device_name()) if cuda.is_available() else ""


def is_about_devices(probe: str) -> bool:
    """Whether this question is expected to have another answer where there is a GPU."""
    return probe in (DEVICES, CARD) or _ABOUT_DEVICES.search(probe) is not None


def changes(before: Mapping[str, Any], libraries_only: bool = False) -> str:
    """`libraries_only` is for where other devices were asked for, and so other builds too."""
    current = describe()
    if libraries_only:
        before = {key: str(before[key]).partition("+")[0] for key in _LIBRARIES if key in before}
        current = {key: str(value).partition("+")[0] for key, value in current.items()}
    different = [key for key in current if key in before and current[key] != before[key]]
    return "; ".join(f"{key} was {before[key]} and is {current[key]}" for key in different)
