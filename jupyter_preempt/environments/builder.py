"""Builds an environment where the workers can see it. Its source is sent with each call.

It runs on a pod, or on the login node, which has the network that workers may lack. Each build has a
folder of its own, and a link named by the hash is made last, so a half-built environment is never
used. A request is what `Wanted.request` returns, or else names an image.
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

from . import cuda
from .cuda import Build
from .installers import installs_with_uv, pip_install
from .torch_install import (
    TorchFetcher,
    UnfitError,
    builds_for,
    chooses_torch,
    hardware_for,
    no_torch,
)

BUILDING = "building"
NOTE = "note: "  # Begins a line of output that is for the user.


def run(*words: object) -> None:
    done = subprocess.run(list(map(str, words)), stdin=subprocess.DEVNULL, stdout=sys.stderr)
    if done.returncode:
        sys.exit(1)


def program(*names: str) -> str:
    found = next(filter(None, map(shutil.which, names)), None)
    return found or sys.exit(f"This needs `{names[0]}`. Load it in the profile's `setup`.")


def with_pip(folder: Path, request: dict[str, str], builds: list[Build]) -> None:
    if not request["requirements"]:
        return run(sys.executable, "-m", "venv", "--without-pip", folder / "made")
    if chooses_torch(request) and not builds:
        sys.exit(no_torch(request, {}))
    run(sys.executable, "-m", "venv", folder / "made")
    if chooses_torch(request):
        with_first_torch_that_works(folder, request, builds)
    else:
        install(folder, request, [])
        add_optional(folder, request, [])


def install(folder: Path, request: dict[str, str], options: list[str]) -> None:
    for name in ("requirements", "constraints"):
        (folder / f"{name}.txt").write_text(request[name], encoding="utf-8")
    files = ["-r", folder / "requirements.txt", "-c", folder / "constraints.txt"]
    # pip also takes what uv does not, and its errors are the ones that the docs explain.
    if not installs_with_uv(folder / "made/bin/python", *files, *options):
        run(*pip_install(folder / "made/bin/python", *files, *options))


def add_optional(folder: Path, request: dict[str, str], options: list[str]) -> None:
    """The job may never use them, so none is compiled, and one that cannot be had is left out."""
    if not (pins := request.get("optional", "").split()):
        return
    limits = folder / "limits.txt"  # Nothing that is installed may be replaced for their sake.
    required = re.sub(r"\[.*?\]", "", request["requirements"])
    limits.write_text(required + request["constraints"], encoding="utf-8")

    def succeeds(*wanted: str) -> bool:
        words = ["--only-binary=:all:", "-c", limits, *options, *wanted]
        command = pip_install(folder / "made/bin/python", *words)
        return not subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True).returncode

    if not succeeds(*pins) and (missing := [pin for pin in pins if not succeeds(pin)]):
        add_note(
            folder,
            f"The environment lacks {', '.join(missing)}, for which pip found no wheel that fits. "
            "If the job needs one, import it in the job.",
        )


def add_note(folder: Path, text: str) -> None:
    with open(folder / "notes.txt", "a", encoding="utf-8") as notes:
        notes.write(f"{text}\n")


def with_first_torch_that_works(folder: Path, request: dict[str, str], builds: list[Build]) -> None:
    python, reasons = folder / "made/bin/python", dict[str, list[str]]()
    fetcher = TorchFetcher(python)
    for build in builds:
        lists = ("requirements", "constraints", "optional")
        pinned = {name: build.pin(request.get(name, "")) for name in lists}
        try:
            options = fetcher.fetch(build, request["requirements"])
            install(folder, pinned, options)
            if request.get("on_card") and build.name != "cpu":
                trouble = cuda.trouble_on_the_card(python)
                if trouble and cuda.blames_the_build(trouble):
                    raise UnfitError(trouble)
        except UnfitError as error:
            reasons.setdefault(str(error), []).append(build.name)
            if any(folder.glob("made/lib/python*/site-packages/torch")):
                run(sys.executable, "-m", "venv", "--clear", folder / "made")
            continue
        note = f"The job gets the `{build.name}` build of torch {build.version}."
        if "other_builds" in request and request.get("own_build", build.name) != build.name:
            note += (
                f" Yours, `{request['own_build']}`, cannot be had there or does not suit the GPU."
            )
        add_note(folder, note)
        return add_optional(folder, pinned, options)
    sys.exit(no_torch(request, reasons))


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


def can_serve(request: dict[str, str]) -> bool:
    """Whether this interpreter has the required packages, and a torch that works on this card."""
    if request["conda"] or not is_installed(request["requirements"]):
        return False
    if "own_build" in request and "other_builds" not in request and not has_own_build(request):
        return False
    if not request.get("on_card") or request.get("own_build") == "cpu":
        return True
    trouble = cuda.trouble_on_the_card(sys.executable)
    # With no card to be seen, the check before the job's start says what is wrong.
    return not trouble or not (cuda.blames_the_build(trouble) or cuda.cards_here())


def has_own_build(request: dict[str, str]) -> bool:
    here = metadata.version("torch").partition("+")[2] or cuda.PYPI
    return here == Build.parse(request["own_build"], "").name


def lacks_nothing(request: dict[str, str]) -> bool:
    """Whether this interpreter also has the user's build of torch, and the optional packages."""
    try:
        for pin in request.get("optional", "").split():
            metadata.version(pin.partition("=")[0])
    except metadata.PackageNotFoundError:
        return False
    return "own_build" not in request or has_own_build(request)


def built(root: Path, request: dict[str, str]) -> Path:
    """The environment's interpreter or the image, which is made unless it is there."""
    uses_pip = not (request.get("image") or request["conda"])
    base = [os.path.realpath(sys.executable), sys.version] if uses_pip else []
    parts: list[object] = [request, base, platform.machine()]
    builds: list[Build] = []
    if chooses_torch(request):
        hardware = hardware_for(request)
        builds = builds_for(request, hardware)
        # Cards that lead to the same builds share an environment, unless it is tried on the card.
        parts[0] = {name: text for name, text in request.items() if name != "cards"}
        parts += [builds, hardware if request.get("on_card") else None]
    ready = root / hashlib.sha256(json.dumps(parts, sort_keys=True).encode()).hexdigest()[:16]
    root.mkdir(mode=0o700, parents=True, exist_ok=True)
    with open(ready.with_suffix(".lock"), "w") as lock:
        # Lustre may have no locks. Then both build, and one wins.
        with contextlib.suppress(OSError):
            fcntl.lockf(lock, fcntl.LOCK_EX)
        if not ready.exists():
            print(BUILDING, flush=True)
            folder = Path(tempfile.mkdtemp(prefix=f"{ready.name}-", dir=root))
            try:
                if uses_pip:
                    with_pip(folder, request, builds)
                elif request.get("image"):
                    with_apptainer(folder, request)
                else:
                    with_conda(folder, request)
                with contextlib.suppress(FileExistsError):
                    ready.symlink_to(folder / "made")
            finally:
                if ready.resolve() != (folder / "made").resolve():
                    shutil.rmtree(folder, ignore_errors=True)
    with contextlib.suppress(FileNotFoundError):
        for note in ready.resolve().with_name("notes.txt").read_text("utf-8").splitlines():
            print(f"{NOTE}{note}")
    return ready.resolve() if request.get("image") else ready.resolve() / "bin/python"


def settle(root: Path, request: dict[str, str]) -> Path:
    if not (request.get("reuse") and can_serve(request)):
        return built(root, request)
    if lacks_nothing(request):
        return Path(sys.executable)
    try:
        return built(root, request)
    except SystemExit:  # A pod may reach no index, and its image has all that is required.
        print(f"{NOTE}No environment can be built here, so the job uses the pod's own Python.")
        return Path(sys.executable)


if __name__ == "__main__":
    print(json.dumps(str(settle(Path(sys.argv[1]), json.load(sys.stdin)))))
