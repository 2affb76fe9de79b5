import os
import shutil

import pytest


def missing(reason):
    """A real part is not here. That is a failure in CI."""
    (pytest.fail if os.environ.get("CI") else pytest.skip)(f"{reason}. Run scripts/test.")


def program(name):
    return shutil.which(name) or missing(f"`{name}` is not installed")
