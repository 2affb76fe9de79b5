"""The command lines that install packages. It is sent along with `builder`."""

from __future__ import annotations

import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

# uv has options of the same names.
_PASSED_ON = ("index-url", "extra-index-url", "find-links", "constraint")
# These of pip's settings do not bear on what is installed, or on how an index is reached.
_HARMLESS = re.compile(
    r"(default-)?timeout|retries|disable-pip-version-check|(no-)?cache-dir|root-user-action|"
    r"break-system-packages|progress-bar|quiet|no-input|no-color|config-file"
)


def pip_install(python: Path, *words: object) -> list[str]:
    options = ["install", "-q", "--disable-pip-version-check", *map(str, words)]
    return [str(python), "-Im", "pip", *options]


def pip_config(python: Path) -> str:
    """What `pip config list` prints."""
    command = [str(python), "-Im", "pip", "config", "list"]
    done = subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True)
    return done.stdout.decode(errors="replace")


def uv_options(config: str) -> list[str] | None:
    """The options with which uv looks where pip would. None if pip has a setting that uv lacks."""
    found = re.findall(r"^([^.=]+)\.([\w-]+)='(.*)'$", config, re.MULTILINE)
    ranks = {"global": 0, "install": 1, ":env:": 2}
    in_order = sorted((ranks[place], name, value) for place, name, value in found if place in ranks)
    options = ["--index-strategy", "unsafe-best-match"]  # As pip does, it asks all indexes.
    for name, value in {name: value for _, name, value in in_order}.items():
        if name in _PASSED_ON:
            options += [f"--{name}={place}" for place in value.replace("\\n", " ").split()]
        elif name == "no-index":
            options += [] if value.lower() in ("0", "false", "no", "off") else ["--no-index"]
        elif name == "cert" and value == os.environ.get("SSL_CERT_FILE"):
            continue  # uv reads that variable.
        elif not _HARMLESS.fullmatch(name):
            return None
    return options


def installs_with_uv(python: Path, *words: object) -> bool:
    """Install with uv, which fetches in parallel. False if the machine has none, or it fails."""
    uv = shutil.which("uv") or shutil.which("uv", path=os.path.expanduser("~/.local/bin"))
    if not uv or (options := uv_options(pip_config(python))) is None:
        return False
    command = [uv, "pip", "install", "-q", "--no-config", "--no-cache", "--compile-bytecode"]
    command += ["--python", str(python), *options, *map(str, words)]
    return not subprocess.run(command, stdin=subprocess.DEVNULL, stdout=sys.stderr).returncode
