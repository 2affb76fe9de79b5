"""Which builds of torch a request allows, and where pip finds them. It is sent along with `builder`."""

from __future__ import annotations

import re
import subprocess
from pathlib import Path

from . import cuda
from .cuda import Build, Hardware
from .installers import pip_config, pip_install


class UnfitError(Exception):
    """This build cannot be had, or does not work here."""


def chooses_torch(request: dict[str, str]) -> bool:
    return "own_build" in request or "other_builds" in request


def hardware_for(request: dict[str, str]) -> Hardware:
    """A login node's own card says nothing about those of the nodes. Its driver is a hint."""
    if request.get("on_card"):
        return Hardware(cuda.driver_here(), cuda.cards_here())
    return Hardware(cuda.driver_here(), tuple(map(float, request.get("cards", "").split())))


def builds_for(request: dict[str, str], hardware: Hardware) -> list[Build]:
    """In the order in which they are tried."""
    version = cuda.family_pins(request["requirements"])["torch"]
    own = Build.parse(request["own_build"], version) if "own_build" in request else None
    others = [Build(name, version) for name in request.get("other_builds", "").split()]
    builds = cuda.in_order(own, others, hardware)
    if request.get("on_card") and others:
        return [build for build in builds if build.runs_with(hardware.driver)]
    return builds


def no_torch(request: dict[str, str], reasons: dict[str, list[str]]) -> str:
    version = cuda.family_pins(request["requirements"])["torch"]
    driver, cards = hardware_for(request)
    facts = [f"a driver for CUDA {driver}"] if driver else []
    facts += [f"compute capability {card}" for card in cards]
    suitable = f" for {' and '.join(facts)}" if facts else ""
    return "\n".join(
        [
            f"No build of torch {version} was found{suitable}.",
            *(f"  {', '.join(names)}: {reason[:160]}" for reason, names in reasons.items()),
            "Name a build or the address of its index with --torch-build, as in --torch-build "
            f"{cuda.PYTORCH_INDEX}/cu126. An old card or driver may need an older torch.",
        ]
    )


def _ask(command: list[str]) -> subprocess.CompletedProcess[str]:
    return subprocess.run(
        command, stdin=subprocess.DEVNULL, capture_output=True, text=True, errors="replace"
    )


def names_own_index(config: str) -> bool:
    """Whether the output of `pip config list` rules out PyPI. Then it rules out PyTorch's too."""
    settings = dict(re.findall(r"^[^.=]+\.(index-url|no-index)='(.*)'$", config, re.MULTILINE))
    if settings.get("no-index", "0").lower() not in ("0", "false", "no", "off"):
        return True
    return not settings.get("index-url", "https://pypi.org/").startswith("https://pypi.org/")


class TorchFetcher:
    """Puts torch and its family into a virtual environment, without their dependencies."""

    def __init__(self, python: Path) -> None:
        self._python = python
        self._closed: str | None = None  # Why PyTorch's own index is not asked.
        if names_own_index(pip_config(python)):
            self._closed = "pip's settings here name their own index, which does not have it"

    def fetch(self, build: Build, requirements: str) -> list[str]:
        """Returns the options with which pip has found it. pip's own indexes are asked first."""
        pins = build.pin("\n".join(f"{n}=={v}" for n, v in cuda.family_pins(requirements).items()))
        sources = [build.address] if build.address else [""]
        if build.public_index and not (build.address or self._closed):
            sources.append(build.public_index)
        for index in sources:
            options = ["--extra-index-url", index] if index else []
            done = _ask(pip_install(self._python, "--no-deps", *options, *pins.split()))
            if not done.returncode:
                self._refuse_cpu_build(build)
                return options
        raise UnfitError(self._why_not(build, index, done.stderr))

    def _why_not(self, build: Build, index: str, said: str) -> str:
        """`said` is what pip printed when it was given `index`, the last one that was tried."""
        if index == build.public_index and not build.address and "Retrying" in said:
            self._closed = f"{cuda.PYTORCH_INDEX} cannot be reached from here"
        last = (said.strip().splitlines() or ["pip failed"])[-1].removeprefix("ERROR: ")
        is_missing = "No matching distribution" in last and build.public_index and not build.address
        return self._closed if is_missing and self._closed else last

    def _refuse_cpu_build(self, build: Build) -> None:
        """Some of PyPI's for ARM are such, and so are some sites' own."""
        for file in self._python.parents[1].glob("lib/python*/site-packages/torch/version.py"):
            if build.name != "cpu" and not cuda.compiled_for(file.read_text()):
                raise UnfitError("it is a CPU build")
