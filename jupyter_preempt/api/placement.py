"""From a profile and options to a spec that its backend has accepted."""

from __future__ import annotations

import os
import shutil
import sys
from collections.abc import Mapping
from typing import Any

from ..backends import backend_named
from ..model.profiles import load_profiles
from ..model.spec import BACKEND_OWN, Spec, overlay
from ..runner.formats import PreemptError

# These tie a process to the kernel or the hub session that it was started from.
_NOT_INHERITED = ("JPY_", "JUPYTERHUB_", "JUPYTER_TOKEN", "CLICOLOR", "FORCE_COLOR", "MPLBACKEND")


def inherited_environment() -> dict[str, str]:
    return {
        name: value for name, value in os.environ.items() if not name.startswith(_NOT_INHERITED)
    }


def resolve(profile: str | None, options: Mapping[str, Any]) -> tuple[str, Spec]:
    name, defaults = load_profiles().choose(profile)
    return name, Spec(**overlay(defaults, options))


def check(profile: str, spec: Spec, environment: dict[str, str]) -> list[str]:
    """Raise if the job could not run there. Returns what the user should know."""
    backend = backend_named(spec.backend)
    for option in BACKEND_OWN:
        if getattr(spec, option) and option not in backend.options:
            raise PreemptError(
                f"--{option} means nothing to profile `{profile}`, whose backend is "
                f"{spec.backend}. Leave it out, or choose a Slurm profile with --on."
            )
    if spec.nodes > 1:
        raise PreemptError(
            "Jobs on several nodes are not available in this release. Leave out --nodes."
        )
    return backend.check(spec, environment)


def interpreter(spec: Spec) -> str:
    if spec.python is None:
        return sys.executable
    path = os.path.expanduser(spec.python)
    if spec.setup:  # Its lines may put the interpreter on the PATH.
        return os.path.abspath(path) if os.sep in path else path
    found = shutil.which(path)
    if found is None:
        raise PreemptError(
            f"--python {spec.python}: there is no such program. Give the path of a Python 3.9 or "
            "later."
        )
    return os.path.abspath(found)
