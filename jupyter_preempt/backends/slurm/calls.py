"""Runs one of Slurm's commands."""

from __future__ import annotations

import re
import shlex
from collections.abc import Sequence

from ...runner.slurm.commands import NO_ANSWER, NOT_NOW
from ...transport import NoAnswerError, RefusedError, Transport
from ...transport.base import Done, NotNowError

# People set these to change what the commands select and print.
_PLAIN = "unset ${!SQUEUE_@} ${!SCANCEL_@} ${!SINFO_@} ${!SCONTROL_@}"


def call(transport: Transport, words: Sequence[str], before: str = ":", send: str = "") -> Done:
    script = f"{_PLAIN}; {before}; exec {shlex.join(words)}"
    done = transport.run(script, [send.encode()])
    if done.status == 127:
        raise RefusedError(
            f"`{words[0]}` is not on the PATH of {transport.name}. Run this on the cluster, or name "
            "its login node as `host` in the profile."
        )
    if done.status:
        said = "; ".join(
            re.sub(rf"^{words[0]}: (error: )?", "", line) for line in done.err.splitlines()
        )
        if NO_ANSWER.search(said) or done.status < 0:
            raise NoAnswerError(f"Slurm does not answer: {said}.")
        if NOT_NOW.search(said):
            raise NotNowError(f"Slurm refuses for now: {said}.")
        raise RefusedError(f"Slurm refused: {said}.")
    return done
