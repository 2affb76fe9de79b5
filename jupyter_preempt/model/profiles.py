"""Loads profiles, which are named sets of options, from `jupyter_preempt.toml`."""

from __future__ import annotations

import os
import shutil
import sys
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from jupyter_core.paths import jupyter_config_path

from ..formats.errors import PreemptError
from .limits import Limits
from .options import overlay, parse_options
from .suggest import did_you_mean
from .user_files import read_text

if sys.version_info >= (3, 11):
    import tomllib
else:
    import tomli as tomllib

FILE = "jupyter_preempt.toml"
_IMPLIED = {"slurm": {"backend": "slurm"}, "k8s": {"backend": "kubernetes"}}
_SETTINGS = ("default", "profiles", "limits")


@dataclass(frozen=True)
class Profiles:
    """The profiles of all config files, the name of the default one, and the limits."""

    default: str
    options: dict[str, dict[str, Any]]
    limits: Limits

    def choose(self, name: str | None) -> tuple[str, dict[str, Any]]:
        """The name and the options of this profile, or of the default one.

        Raises if it is unknown.
        """
        name = name or self.default
        if name in self.options:
            return name, self.options[name]
        if name == "k8s":  # It is not listed: many a kubeconfig is for something else.
            return name, dict(_IMPLIED[name])
        if name == "slurm":
            raise PreemptError(
                "There is no profile `slurm`, because `sbatch` is not on the PATH. Run this on "
                "the cluster, or reach it with `preempt init --host LOGIN_NODE`."
            )
        raise PreemptError(
            f"There is no profile `{name}`.{did_you_mean(name, self.options)} The profiles are: "
            f"{', '.join(self.options)}. Add others in {FILE}."
        )


def config_files(beside: Path | None) -> list[Path]:
    """The config files that exist, in the order in which they override each other."""
    folders = [*reversed(jupyter_config_path())]
    # A kernel starts in its notebook's folder, and `%cd` does not move the notebook.
    notebook = os.environ.get("JPY_SESSION_NAME", "")
    folders += [os.path.dirname(notebook)] if os.path.isabs(notebook) else []
    files = [
        path
        for folder in (*folders, beside or os.getcwd())
        if (path := Path(folder, FILE)).is_file()
    ]
    if named := os.environ.get("JUPYTER_PREEMPT_CONFIG"):
        if not os.path.isfile(os.path.expanduser(named)):
            raise PreemptError(
                f"JUPYTER_PREEMPT_CONFIG names {named}, which is not a file. Create it, or unset "
                "the variable."
            )
        files.append(Path(named).expanduser())
    return files


def _read(path: Path) -> dict[str, Any]:
    try:
        return tomllib.loads(read_text(path))
    except tomllib.TOMLDecodeError as error:
        raise PreemptError(
            f'Cannot read {path}: {error}. Text values need straight quotes, as in mem = "16G".'
        ) from None


def load_profiles(beside: Path | None = None) -> Profiles:
    """Read and merge all config files. `beside` takes the place of the working directory."""
    default = "local"
    limits = Limits()
    options: dict[str, dict[str, Any]] = {"local": {"backend": "local"}}
    if shutil.which("sbatch"):
        options["slurm"] = {"backend": "slurm"}
    for path in config_files(beside):
        content = _read(path)
        for key in content.keys() - set(_SETTINGS):
            hint = did_you_mean(key, _SETTINGS) or " Options go under [profiles.NAME]."
            raise PreemptError(f"`{key}` in {path} is not a setting.{hint}")
        limits = limits.tightened(content.get("limits", {}), path)
        default = content.get("default", default)
        tables = content.get("profiles", {})
        if not isinstance(default, str):
            raise PreemptError(f"`default` in {path} must be the name of a profile, in quotes.")
        if not isinstance(tables, dict) or not all(isinstance(t, dict) for t in tables.values()):
            raise PreemptError(
                f"In {path}, give each profile a heading of its own: [profiles.NAME]."
            )
        for name, table in tables.items():
            for key in ("template", "requirements"):
                if isinstance(table.get(key), str):
                    table[key] = str(path.parent / os.path.expanduser(table[key]))
            parsed = parse_options(table, profile=f"profile `{name}` of {path}")
            options[name] = overlay(options.get(name, _IMPLIED.get(name, {})), parsed)
    for name, profile in options.items():
        if "backend" not in profile:
            raise PreemptError(
                f'Profile `{name}` names no backend. Add one, as in backend = "slurm".'
            )
    return Profiles(default, options, limits)
