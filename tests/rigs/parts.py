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
