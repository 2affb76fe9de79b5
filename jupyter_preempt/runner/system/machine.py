"""Describes what a bit-for-bit result depends on besides the job: hardware and library versions."""

from __future__ import annotations

import functools
import os
import platform
import re
import sys
from collections.abc import Mapping
from typing import Any

from . import proc

_LIBRARIES = (
    *("torch", "numpy", "scipy", "sklearn", "pandas", "jax", "tensorflow", "transformers"),
    *("accelerate", "peft", "lightning", "keras", "optax", "xgboost", "lightgbm"),
)
# What code finds out, wherever and however it asks about torch's devices.
DEVICES, CARD = "the set of devices", "the kind of GPU"
_ABOUT_DEVICES = re.compile(r"cuda|mps|xpu|gpu|device|accelerator|backend|bf16", re.IGNORECASE)


@functools.cache
def _processor() -> str:
    return proc.processor() or platform.machine()


def describe() -> dict[str, Any]:
    """The processor, the GPU, and the versions of Python and of the loaded libraries."""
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
    """The numbers of GPUs and ranks, as text to compare with another machine's."""
    torch, ranks = sys.modules.get("torch"), os.environ.get("WORLD_SIZE", 1)
    apple = ", and Apple's" if torch and torch.backends.mps.is_available() else ""
    return f"{torch.cuda.device_count() if torch else 0} GPUs, {ranks} ranks{apple}"


def card() -> str:
    """The name of the GPU. Empty if there is none."""
    cuda = sys.modules["torch"].cuda
    return str(cuda.get_device_name()) if cuda.is_available() else ""


def is_about_devices(probe: str) -> bool:
    """Whether a probe, such as `torch.cuda.is_available()`, is expected to differ with a GPU."""
    return probe in (DEVICES, CARD) or _ABOUT_DEVICES.search(probe) is not None


def changes(before: Mapping[str, Any], libraries_only: bool = False) -> str:
    """Say what differs from an earlier `describe()`, or "" if nothing does.

    `libraries_only` ignores the hardware and the builds, for a job that was moved on purpose.
    """
    current = describe()
    if libraries_only:
        before = {key: str(before[key]).partition("+")[0] for key in _LIBRARIES if key in before}
        current = {key: str(value).partition("+")[0] for key, value in current.items()}
    different = [key for key in current if key in before and current[key] != before[key]]
    return "; ".join(f"{key} was {before[key]} and is {current[key]}" for key in different)
