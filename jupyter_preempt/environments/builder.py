"""Builds an environment where the workers can see it. Its source is sent with each call.

It runs on the login node, which has the network that workers may lack. Each build has a folder of
its own, and a link named by the hash is made last, so a half-built environment is never used.
"""

from __future__ import annotations

import contextlib
import fcntl
import hashlib
import json
import os
import platform
import re
import shutil
import subprocess
import sys
import tempfile
from importlib import metadata
from pathlib import Path


def run(*words: object) -> None:
    done = subprocess.run(list(map(str, words)), stdin=subprocess.DEVNULL, stdout=sys.stderr)
    if done.returncode:
        sys.exit(1)


def program(*names: str) -> str:
    found = next(filter(None, map(shutil.which, names)), None)
    return found or sys.exit(f"This needs `{names[0]}`. Load it in the profile's `setup`.")


def with_pip(folder: Path, request: dict[str, str]) -> None:
    for name in ("requirements", "constraints"):
        (folder / f"{name}.txt").write_text(request[name], encoding="utf-8")
    if not request["requirements"]:
        return run(sys.executable, "-m", "venv", "--without-pip", folder / "made")
    run(sys.executable, "-m", "venv", folder / "made")
    files = ["-r", folder / "requirements.txt", "-c", folder / "constraints.txt"]
    run(
        folder / "made/bin/python",
        "-Im",
        "pip",
        "install",
        "-q",
        "--disable-pip-version-check",
        *files,
    )


def with_conda(folder: Path, request: dict[str, str]) -> None:
    (folder / "environment.yml").write_text(request["conda"], encoding="utf-8")
    conda = program("conda", "mamba", "micromamba", os.environ.get("CONDA_EXE", "conda"))
    os.environ.update(CONDA_ALWAYS_YES="true", MAMBA_ALWAYS_YES="true")
    run(conda, "env", "create", "-q", "-p", folder / "made", "-f", folder / "environment.yml")
    if not (folder / "made/bin/python").exists():
        sys.exit("The environment has no Python. Add `python` to its dependencies.")


def with_apptainer(folder: Path, request: dict[str, str]) -> None:
    run(program("apptainer", "singularity"), "--quiet", "pull", folder / "made", request["image"])


def is_installed(requirements: str) -> bool:
    """Whether this interpreter has them all. Only plain pins can be told without pip."""
    for line in requirements.splitlines():
        pin = re.fullmatch(r"([\w.-]+)(===?)([\w.!]+)", line)
        try:
            version, _, build = metadata.version(pin[1]).partition("+") if pin else ("", "", "")
        except metadata.PackageNotFoundError:
            return False
        if not pin or version != pin[3] or (pin[2] == "===" and build == "cpu"):
            return False
    return True


def main(root: Path, request: dict[str, str]) -> Path:
    if request.get("reuse") and not request["conda"] and is_installed(request["requirements"]):
        return Path(sys.executable)
    build = with_apptainer if request.get("image") else with_conda if request["conda"] else with_pip
    base = [os.path.realpath(sys.executable), sys.version] if build is with_pip else []
    key = json.dumps([request, base, platform.machine()], sort_keys=True)
    ready = root / hashlib.sha256(key.encode()).hexdigest()[:16]
    root.mkdir(mode=0o700, parents=True, exist_ok=True)
    with open(ready.with_suffix(".lock"), "w") as lock:
        with contextlib.suppress(
            OSError
        ):  # Lustre may have no locks. Then both build, and one wins.
            fcntl.lockf(lock, fcntl.LOCK_EX)
        if not ready.exists():
            print("building", flush=True)
            folder = Path(tempfile.mkdtemp(prefix=f"{ready.name}-", dir=root))
            try:
                build(folder, request)
                with contextlib.suppress(FileExistsError):
                    ready.symlink_to(folder / "made")
            finally:
                if ready.resolve() != (folder / "made").resolve():
                    shutil.rmtree(folder, ignore_errors=True)
    return ready.resolve() if build is with_apptainer else ready.resolve() / "bin/python"


if __name__ == "__main__":
    print(json.dumps(str(main(Path(sys.argv[1]), json.load(sys.stdin)))))
