"""Tries the job's frameworks on the GPU. It runs in the job's interpreter, for `gpu_check`."""

from __future__ import annotations

import contextlib
import dataclasses
import importlib
import json
import sys
from dataclasses import dataclass, field
from typing import Any

from ..system.installed import FRAMEWORKS, Installed

REPORT = "jupyter-preempt GPU report: "  # Frameworks print lines of their own.


@dataclass
class Trial:
    """How one framework fared. All but `works` is there to explain a failure."""

    framework: str
    works: bool = False
    file: str = ""
    version: str = ""
    error: str = ""
    is_gpu_build: bool = False
    cuda: str = ""
    card: str = ""  # The one that was tried last. Empty if none is visible.
    capability: int = 0  # 70 for a V100.
    architectures: list[str] = field(default_factory=list)  # Such as `sm_75`.


def _try_torch(torch: Any, trial: Trial) -> None:
    trial.cuda = torch.version.cuda or ""
    trial.is_gpu_build = bool(trial.cuda or getattr(torch.version, "hip", None))
    torch.cuda.init()  # Unlike `is_available`, it raises with the reason.
    devices = range(torch.cuda.device_count())
    # One of each kind is enough, and each takes a second.
    for (major, minor), device in {torch.cuda.get_device_capability(d): d for d in devices}.items():
        trial.card, trial.capability = torch.cuda.get_device_name(device), 10 * major + minor
        try:
            (torch.ones(2, device=f"cuda:{device}") + 1).sum().item()
        except RuntimeError:
            with contextlib.suppress(AttributeError):  # Only a real CUDA build can tell.
                trial.architectures = torch.cuda.get_arch_list()
            raise
    trial.works = bool(devices)


def _try(framework: str) -> Trial:
    module = importlib.import_module(framework)
    trial = Trial(framework, file=module.__file__ or "", version=str(module.__version__))
    try:
        if framework == "torch":
            _try_torch(module, trial)
        elif framework == "jax":
            trial.works = module.default_backend() != "cpu"
        else:
            trial.works = bool(module.config.list_physical_devices("GPU"))
    except Exception as error:
        trial.error = str(error).strip() or type(error).__name__
    return trial


def _frameworks(modules: list[str]) -> list[str]:
    """Those that the job imports, or else those behind the libraries that it imports."""
    if imported := [name for name in FRAMEWORKS if name in modules]:
        return imported
    installed = Installed()
    behind = installed.frameworks_behind(installed.providers(modules))
    return [name for name in FRAMEWORKS if name in behind and installed.providers([name])]


def main() -> None:
    """The arguments are the job's top-level modules."""
    trials = []
    for framework in _frameworks(sys.argv[1:]):
        trials.append(_try(framework))
        if trials[-1].works:
            break
    print(f"\n{REPORT}{json.dumps(list(map(dataclasses.asdict, trials)))}", flush=True)


if __name__ == "__main__":
    main()
