"""Stands for the notebook in a process that multiprocessing starts with `spawn` or `forkserver`.

multiprocessing runs this file as `__mp_main__`, and makes its globals the new `__main__`.
"""

from __future__ import annotations

import contextlib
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
from ..workdir.working_folder import Workdir
from . import user_api


def _definitions() -> dict[str, Any]:
    sys.modules["__main__"] = notebook = ModuleType("__main__")
    namespace = vars(notebook)
    bundle = Bundle(Path(os.environ[BUNDLE]))
    layout = RunLayout(Path(os.environ[RUN]))
    manifest = bundle.manifest()
    settings = RunSettings.read(layout.settings, bundle.settings)
    secrets = Secrets.from_environment(settings.secrets)
    # This is all that a rewritten generator asks of the tracker.
    frames.tracker = SimpleNamespace(step=0, namespace=namespace)
    unpacking = Unpacking(
        namespace, Purpose.START, secrets, Handles(namespace), warn=lambda text: None
    )
    workdir = Workdir.current(layout, manifest, settings)
    prelude = Prelude(bundle, manifest, workdir, unpacking, settings.swept)
    cwd = os.getcwd()
    user_api.pass_through_tracked_loops()
    prelude.run()
    os.chdir(cwd)
    for node in prelude.cell:
        if isinstance(node, edits.REDEFINITIONS):
            with contextlib.suppress(NameError):  # It needs something that the cell computes.
                prelude.execute(compiler.compile_top_level([node], prelude.cell_source))
    return {name: value for name, value in namespace.items() if not name.startswith("__")}


if __name__ == "__mp_main__":
    globals().update(_definitions())
