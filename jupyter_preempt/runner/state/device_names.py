"""Recognizes values that name a device, such as "cuda:1", and maps them to this machine's devices."""

from __future__ import annotations

import re
import sys
from collections.abc import Iterable
from types import ModuleType
from typing import Any

# Where the kernel has seen a module being put: on a device that the code chose, or plainly on the CPU.
CHOSEN, HOST = "chosen", "host"
_NAME = re.compile(r"(cpu|cuda|mps|xpu)(:\d+)?")
# A string or a number is taken for a device only under such a name: "cuda" may be any text.
_HOLDS_A_DEVICE = re.compile(r"(^|_)dev(ice)?(_type|_name|_str)?$", re.IGNORECASE)
# While a checkpoint from other hardware is restored: the GPU that its process had made the current one.
former_own_gpu: int | None = None


def is_device(value: Any) -> bool:
    """Whether this is a `torch.device`, or a string that could be one."""
    if type(value) is str:
        return len(value) < 10 and _NAME.fullmatch(value) is not None
    return type(value) is getattr(sys.modules.get("torch"), "device", None)


def is_accelerator(value: Any) -> bool:
    """Whether this names a device other than the CPU."""
    return is_device(value) and not str(value).startswith(("cpu", "meta"))


def present(device: Any) -> Any:
    """The same device if this machine has it, else another GPU, else the CPU. As a `torch.device`."""
    import torch

    device = torch.device(device)
    if not is_accelerator(device):
        return device
    if device.type != "cuda" and getattr(torch, device.type).is_available():
        return device
    if not torch.cuda.is_available():
        return torch.device("cpu")
    if device.type != "cuda" or device.index is None:
        return torch.device("cuda")
    if device.index == former_own_gpu:  # A new rank starts from a copy of another's state.
        return torch.device("cuda", torch.cuda.current_device())
    return torch.device("cuda", device.index % torch.cuda.device_count())


def spelled_like(example: Any, device: Any) -> Any:
    """`device` as a string if `example` is one, and otherwise as a `torch.device`."""
    return str(device) if type(example) is str else sys.modules["torch"].device(device)


def here(key: Any, value: Any) -> Any:
    """`value`, which is held under `key`, or a present device if it names an absent one."""
    if type(key) is not str or "torch" not in sys.modules or not _HOLDS_A_DEVICE.search(key):
        return value
    if type(value) is int and key == "execution_device":  # Of Accelerate's hooks.
        found = present(f"cuda:{value}")
        return found.index if found.type == "cuda" else "cpu"
    return spelled_like(value, present(value)) if is_accelerator(value) else value


def replace_absent(loaded: Iterable[Any]) -> None:
    """Replace the names of absent devices in these dicts, and in these objects' attributes."""
    for holder in loaded:
        if not issubclass(type(holder), dict):
            has_own = type(holder).__dictoffset__ and not isinstance(holder, (type, ModuleType))
            holder = object.__getattribute__(holder, "__dict__") if has_own else {}
        if isinstance(holder, dict):
            for key, value in list(dict.items(holder)):
                if type(value) in (str, int) and (mended := here(key, value)) != value:
                    dict.__setitem__(holder, key, mended)
