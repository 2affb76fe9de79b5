"""Finds a Python at a site, and has environments and images made there."""

from __future__ import annotations

import io
import json
import shlex
import sys
from collections.abc import Callable, Sequence

from ..runner.remote.programs import program_source
from ..transport import NoAnswerError, RefusedError, Transport
from ..transport.base import SILENCE, after_setup
from .builder import BUILDING, NOTE

_TELL_PATH = "import sys; assert sys.version_info >= (3, 9); print(sys.executable)"

BUILDER = tuple(
    f"environments.{name}" for name in ("cuda", "installers", "torch_install", "builder")
)


def _with_setup(transport: Transport, setup: Sequence[str], script: str) -> str:
    # `module` is a function that only a login shell has. One that is reached over SSH is one already.
    script = after_setup(setup) + script
    return f"bash -lc {shlex.quote(script)}" if setup and not transport.is_login_shell else script


def find_python(transport: Transport, setup: Sequence[str], named: str | None) -> str:
    """The path of a Python at the site.

    The kernel's version comes first, since the same packages are sure to exist for it.
    """
    names = [
        f"python3.{sys.version_info.minor}",
        "python3",
        *(f"python3.{n}" for n in range(15, 8, -1)),
    ]
    words = " ".join(map(shlex.quote, [named] if named else names))
    script = f'for p in {words}; do "${{p/#\\~/$HOME}}" -c {shlex.quote(_TELL_PATH)} && exit; done'
    try:
        done = transport.run(_with_setup(transport, setup, script))
    except NoAnswerError:
        if not setup:
            raise
        transport.run("true")  # This raises if it is the host that does not answer.
        raise RefusedError(
            f"The profile's `setup` does not end within {SILENCE:g} s on {transport.name}, where it is "
            'run to find Python. Put its slow lines under `if [ -n "$SLURM_JOB_ID" ]; then`, so that '
            "only a job runs them."
        ) from None
    if done.status:
        what = f"--python {named} is not a" if named else "There is no"
        raise RefusedError(
            f"{what} Python 3.9 or later on {transport.name}. Give the path of one there with "
            "--python, or load its module in the profile's `setup`."
        )
    return done.out.splitlines()[-1]


def make(
    transport: Transport,
    setup: Sequence[str],
    python: str,
    root: str,
    request: dict[str, str],
    tell: Callable[[str], object],
) -> str:
    """The path of the environment's interpreter or of the image, which is made unless it is there."""
    what = f"the image {request['image']}" if "image" in request else "the job's environment"
    script = (
        f"exec {shlex.join([python, '-I', '-c', program_source(*BUILDER), f'{root}/environments'])}"
    )
    script, last = _with_setup(transport, setup, script), b""
    with transport.stream(script, [json.dumps(request).encode()], silence=None) as reply:
        for last in io.BufferedReader(reply):
            line = last.decode(errors="replace").rstrip("\n")
            if line == BUILDING:
                tell(f"Preparing {what} on {transport.name}. Later jobs reuse it.")
            elif line.startswith(NOTE):
                tell(line.removeprefix(NOTE))
    if reply.status:
        said = "\n".join(reply.err.splitlines()[-12:])
        advice = (
            "Check its name, or give the path of an image that is there."
            if "image" in request
            else "List the packages in a file for --requirements, or name an interpreter that has "
            "them with --python."
        )
        raise RefusedError(f"Cannot prepare {what} on {transport.name}:\n{said}\n{advice}")
    return str(json.loads(last))
