"""Stands for the notebook in a process that multiprocessing starts with `spawn` or `forkserver`.

multiprocessing runs this file as `__mp_main__`, and makes its globals the new `__main__`.
"""

from __future__ import annotations

import contextlib
import functools
import os
import sys
from pathlib import Path
from types import ModuleType, SimpleNamespace
from typing import Any

from ...formats.bundle import Bundle
from ...formats.run_layout import RunLayout
from ...formats.run_settings import RunSettings
from ...formats.run_variables import BUNDLE, RUN
from ...formats.secrets import Secrets
from ..cell.prelude import Prelude
from ..flow import frames
from ..rewrite import compiler, edits
from ..state.handles import Handles
from ..state.unpacking import Purpose, Unpacking
from ..system import machine
from ..workdir.working_folder import Workdir
from . import user_api


class _Notebook:
    """The notebook's variables in this process, which are made when the first is needed."""

    def __init__(self) -> None:
        self._module = ModuleType("__main__")
        namespace = vars(self._module)
        bundle = Bundle(Path(os.environ[BUNDLE]))
        layout = RunLayout(Path(os.environ[RUN]))
        self.manifest = manifest = bundle.manifest()
        settings = RunSettings.read(layout.settings, bundle.settings)
        secrets = Secrets.from_environment(settings.secrets)
        # This is all that a rewritten generator asks of the tracker.
        frames.tracker = SimpleNamespace(step=0, namespace=namespace)
        unpacking = Unpacking(
            namespace, Purpose.START, secrets, Handles(namespace), warn=lambda text: None
        )
        workdir = Workdir.current(layout, manifest, settings)
        self._prelude = Prelude(bundle, manifest, workdir, unpacking, settings.swept)
        user_api.pass_through_tracked_loops()
        self._prelude.prepare()

    @functools.cached_property
    def variables(self) -> dict[str, Any]:
        """Runs the job up to its cell, and the cell's definitions."""
        sys.modules["__main__"] = self._module
        prelude, cwd = self._prelude, os.getcwd()
        prelude.run()
        os.chdir(cwd)
        for node in prelude.cell:
            if isinstance(node, edits.REDEFINITIONS):
                with contextlib.suppress(NameError):  # It needs something that the cell computes.
                    prelude.execute(compiler.compile_top_level([node], prelude.cell_source))
        return {name: one for name, one in vars(self._module).items() if not name.startswith("__")}

    def look_up(self, name: str) -> Any:
        """For the module's `__getattr__`."""
        if name.startswith("__") or name not in self.variables:
            raise AttributeError(f"module '__main__' has no attribute {name!r}")
        return self.variables[name]


def _globals() -> dict[str, Any]:
    notebook = _Notebook()
    asks_for_devices = any(map(machine.is_about_devices, notebook.manifest.probes))
    if asks_for_devices and notebook.manifest.script is None:
        # Or each worker of a DataLoader would put a copy of the model on the GPU.
        return {"__getattr__": notebook.look_up}
    return notebook.variables


if __name__ == "__mp_main__":
    globals().update(_globals())
