"""torch's builds, and which of them suit a driver and a card. It is sent along with `builder`.

The rules here only save downloads. Where there is a card, a build is also tried on it.
"""

from __future__ import annotations

import contextlib
import ctypes
import re
import subprocess
from collections.abc import Sequence
from typing import NamedTuple

PYPI = "pypi"
PYTORCH_INDEX = "https://download.pytorch.org/whl"
TORCH_FAMILY = ("torch", "torchvision", "torchaudio")  # They have to be of one build.
_FAMILY_PIN = re.compile(rf"^({'|'.join(TORCH_FAMILY)})===?([\w.!]+)$", re.MULTILINE)
_TINY_KERNEL = "import torch; (torch.ones(2, device='cuda') + 1).sum().item()"
_MISFIT = re.compile("no kernel image|driver.*(too old|insufficient)|not compiled with CUDA")


class Hardware(NamedTuple):
    """What is known of the GPUs that a job will get."""

    driver: int | None = None  # The major version of the newest CUDA that it supports.
    cards: tuple[float, ...] = ()  # Compute capabilities, such as 7.0 for a V100.


class Build(NamedTuple):
    """One build of one version of torch."""

    name: str  # `pypi`, or what follows the plus in `2.13.0+cu126`.
    version: str
    address: str = ""  # Of the index that has it, if the user has given that.

    @classmethod
    def parse(cls, text: str, version: str) -> Build:
        """From its name, or from an index's address, which ends in its name."""
        return cls(text.rpartition("/")[2], version, text if "://" in text else "")

    @property
    def release(self) -> tuple[int, ...]:
        return tuple(map(int, re.findall(r"\d+", self.version)[:2]))

    @property
    def cuda(self) -> tuple[int, int] | None:
        if self.name == PYPI:  # Only the changes that matter to a driver or a card are listed.
            changes = {(2, 11): (13, 0), (2, 8): (12, 8), (2, 1): (12, 1)}
            return next((cuda for since, cuda in changes.items() if self.release >= since), (11, 7))
        found = re.fullmatch(r"cu(\d\d)(\d)", self.name)
        return (int(found[1]), int(found[2])) if found else None

    @property
    def public_index(self) -> str | None:
        if not re.fullmatch(r"cpu|xpu|cu\d+|rocm[\d.]+", self.name):
            return None
        return f"{PYTORCH_INDEX}{'/nightly' if '.dev' in self.version else ''}/{self.name}"

    def runs_with(self, driver: int | None) -> bool:
        """A driver runs every CUDA of its own major version, and all earlier ones."""
        return not (self.cuda and driver) or self.cuda[0] <= driver

    def has_kernels_for(self, card: float) -> bool:
        if not self.cuda:
            return True
        if self.cuda < (12, 8):
            return (3.7 if self.cuda < (12, 0) else 5.0) <= card < 10.0
        has_volta = self.cuda < (13, 0) and (2, 8) <= self.release < (2, 11)
        return card >= (7.0 if has_volta else 7.5)

    def pin(self, requirements: str) -> str:
        """The same lines, with torch and its family pinned to this build."""
        # `==2.1.0` would prefer `2.1.0+cpu` wherever an index has it.
        exact = r"\1===\2" if self.name == PYPI else rf"\1==\2+{self.name}"
        return _FAMILY_PIN.sub(exact, requirements)


def family_pins(requirements: str) -> dict[str, str]:
    """The versions of torch and its family."""
    return dict(_FAMILY_PIN.findall(requirements))


def in_order(own: Build | None, others: Sequence[Build], hardware: Hardware) -> list[Build]:
    """The builds that have kernels for at least one of the cards, the most promising first."""
    if own and not others:
        return [own]  # The user has named it.
    # CUDA 12 also runs with later drivers, and many clusters have none of those.
    assumed_driver = hardware.driver or (12 if hardware.cards else None)

    def doubts(build: Build) -> tuple[bool, bool]:
        driver = hardware.driver if build == own else assumed_driver
        return not all(map(build.has_kernels_for, hardware.cards)), not build.runs_with(driver)

    builds = dict.fromkeys([own, *others] if own else others)
    usable = [
        b for b in builds if not hardware.cards or any(map(b.has_kernels_for, hardware.cards))
    ]
    return sorted(usable, key=doubts)


def compiled_for(version_py: str) -> str | None:
    """From torch's `version.py`, such as `cuda 12.6`. None for a CPU build, which may lack `+cpu`."""
    found = re.search(r"""^(cuda|hip|xpu)\b.*= *['"]([^'"]*)""", version_py, re.MULTILINE)
    return f"{found[1]} {found[2]}" if found else None


def _nvidia_smi(*options: str) -> str:
    with contextlib.suppress(OSError, subprocess.TimeoutExpired):
        return subprocess.run(
            ["nvidia-smi", *options],
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
            errors="replace",
            timeout=60,
        ).stdout
    return ""


def driver_here() -> int | None:
    # From driver 610 on, the label is "CUDA UMD Version".
    if found := re.search(r"CUDA (?:UMD )?Version *: *(\d+)", _nvidia_smi()):
        return int(found[1])
    # A login node may have the driver's library with no card, and then nvidia-smi only fails.
    version = ctypes.c_int()
    with contextlib.suppress(OSError, AttributeError):
        if ctypes.CDLL("libcuda.so.1").cuDriverGetVersion(ctypes.byref(version)) == 0:
            return version.value // 1000 or None
    return None


def cards_here() -> tuple[float, ...]:
    said = _nvidia_smi("--query-gpu=compute_cap", "--format=csv,noheader")
    return tuple(sorted(set(map(float, re.findall(r"^ *(\d+\.\d+) *$", said, re.MULTILINE)))))


def trouble_on_the_card(python: object) -> str | None:
    """Why that interpreter's torch cannot compute on the GPU here. None if it can."""
    done = subprocess.run(
        [str(python), "-I", "-W", "ignore", "-c", _TINY_KERNEL],
        stdin=subprocess.DEVNULL,
        capture_output=True,
        text=True,
        errors="replace",
    )
    if not done.returncode:
        return None
    errors = re.findall(r"^[\w.]*Error: .*", done.stderr, re.MULTILINE)
    return errors[-1] if errors else f"it ended with status {done.returncode}"


def blames_the_build(trouble: str) -> bool:
    """If it does not, as for a card that is busy or hidden, another build would do no better."""
    return bool(_MISFIT.search(trouble))
