import importlib.util
import os
import shutil
from pathlib import Path

import pytest


def missing(reason):
    """A real part is not here. That is a failure in CI."""
    (pytest.fail if os.environ.get("CI") else pytest.skip)(f"{reason}. Run scripts/test.")


def program(name):
    return shutil.which(name) or missing(f"`{name}` is not installed")


def tool(name):
    """A program that scripts/test-tools has installed, or else one on the PATH."""
    return next(map(str, Path(__file__).parents[2].glob(f".tools/*/bin/{name}")), "") or program(
        name
    )


def library(name):
    """Entries for `sys.path`, for a package that is kept apart because others act on finding it."""
    if importlib.util.find_spec(name):
        return []
    folder = Path(__file__).parents[2] / ".tools" / name
    return [str(folder)] if folder.exists() else missing(f"{name} is not installed")
