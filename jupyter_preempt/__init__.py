"""Run a notebook cell as a job that survives eviction.

This file is also the package's root inside a bundle, where only `formats` and `runner` are beside it.
Outside a job, it imports nothing until a name is used.
"""

from __future__ import annotations

import importlib
import os
import sys
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from .api.job import Job, job, jobs
    from .api.sweep import Sweep, sweep
    from .formats.errors import PreemptError
    from .runner.job_process.user_api import artifacts_dir, checkpoint, log, loop
    from .runner.library_loops.tracking import training

if sys.platform == "win32":
    raise ImportError(
        "jupyter-preempt does not run on Windows itself, so use it inside WSL: https://aka.ms/wsl"
    )

__version__ = "0.1.0"
__all__ = [
    "Job",
    "PreemptError",
    "Sweep",
    "artifacts_dir",
    "checkpoint",
    "job",
    "jobs",
    "log",
    "loop",
    "sweep",
    "training",
]

_DEFINED_IN = {
    **dict.fromkeys(("Job", "job", "jobs"), "api.job"),
    **dict.fromkeys(("Sweep", "sweep"), "api.sweep"),
    **dict.fromkeys(("artifacts_dir", "checkpoint", "log", "loop"), "runner.job_process.user_api"),
    "PreemptError": "formats.errors",
    "training": "runner.library_loops.tracking",
}


def __getattr__(name: str) -> Any:
    if name not in _DEFINED_IN:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    value = globals()[name] = getattr(
        importlib.import_module(f"{__name__}.{_DEFINED_IN[name]}"), name
    )
    return value


def __dir__() -> list[str]:
    return [*__all__, "__version__"]


def load_ipython_extension(shell: Any) -> None:
    importlib.import_module(f"{__name__}.magics").load(shell)


def unload_ipython_extension(shell: Any) -> None:
    importlib.import_module(f"{__name__}.magics").unload(shell)


def _jupyter_server_extension_points() -> list[dict[str, Any]]:
    app = importlib.import_module(f"{__name__}.server.app")
    return [{"module": app.__name__, "app": app.PreemptApp}]


# A script with `preempt.loop` joins its attempt now, so that the files which it opens next are known.
if os.environ.pop("JUPYTER_PREEMPT_JOINS", None):
    importlib.import_module(f"{__name__}.runner.checkpointing.attempt").current()
