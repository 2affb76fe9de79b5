"""What the runner knows about libraries. Each module is loaded only after its library is."""

from __future__ import annotations

import functools
import importlib

from ..imports import when_imported

# Inside a job, these also change how the library behaves.
_INSTALLED = {
    "torch": ("torch_state", "torch_loader"),
    "tqdm": ("tqdm_bars",),
}


def install() -> None:
    for library, adapters in _INSTALLED.items():
        for adapter in adapters:
            when_imported(library, functools.partial(_install, adapter))


def _install(adapter: str) -> None:
    importlib.import_module(f"{__name__}.{adapter}").install()
