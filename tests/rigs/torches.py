"""Stand-ins for torch's builds, which are gigabytes, and for `nvidia-smi`.

Both take the machine from $STAND_IN_GPU: `7.0 12.4` is a V100 with a driver for CUDA 12.4.
"""

from rigs.wheels import add_wheel

_TORCH = """
import os, types
from . import version
KERNELS = {kernels}
card, driver = (os.environ.get("STAND_IN_GPU") or "0.0 0.0").split()
if log := os.environ.get("STAND_IN_IMPORTS"):
    print(__version__, file=open(log, "a"))

def init():
    major, minor = map(int, driver.split("."))
    if not version.cuda:
        raise AssertionError("Torch not compiled with CUDA enabled")
    if not major:
        raise RuntimeError("No CUDA GPUs are available")
    if major < int(float(version.cuda)):
        raise RuntimeError(f"The NVIDIA driver on your system is too old (found version {{major * 1000 + minor * 10}}).")

class Tensor:
    __add__ = sum = item = lambda self, *_: self

def ones(size, device):
    init()
    if fault := os.environ.get("STAND_IN_FAULT"):
        raise RuntimeError(fault)
    if not KERNELS[0] <= float(card) * 10 <= KERNELS[-1]:
        raise RuntimeError("CUDA error: no kernel image is available for execution on the device\\nMore lines.")
    return Tensor()

cuda = types.SimpleNamespace(
    init=init,
    device_count=lambda: 1,
    get_device_capability=lambda device: tuple(map(int, card.split("."))),
    get_device_name=lambda device: "Stand-in",
    get_arch_list=lambda: [f"sm_{{number}}" for number in KERNELS],
)
"""
_NVIDIA_SMI = """#!/bin/sh
[ "$STAND_IN_GPU" ] || { echo "No devices were found"; exit 6; }
case $1 in
  --query-gpu=compute_cap) echo "${STAND_IN_GPU% *}";;
  "") echo "| NVIDIA-SMI 1.0   KMD Version: 1.0   CUDA UMD Version: ${STAND_IN_GPU#* } |";;
  *) exit 2;;
esac
"""


def add_torch(index, version, cuda, kernels=None):
    kernels = kernels or ([50, 70, 90] if cuda and float(cuda) < 12.8 else [75, 90, 120])
    modules = {"version": f"cuda = {cuda!r}\nhip = None\n"}
    return add_wheel(index, "torch", version, _TORCH.format(kernels=kernels), modules=modules)


def add_models(index, requires=(), imports="import torch"):
    """Like transformers, it computes with torch, lists that as an extra, and imports it late."""
    modules = {f"model_{number}": imports for number in range(4)}
    return add_wheel(index, "models", "1.0", "", ['torch; extra == "torch"', *requires], modules)


def add_nvidia_smi(folder):
    folder.mkdir(exist_ok=True)
    (folder / "nvidia-smi").write_text(_NVIDIA_SMI)
    (folder / "nvidia-smi").chmod(0o755)
    return folder
