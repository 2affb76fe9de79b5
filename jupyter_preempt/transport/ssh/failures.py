"""Turns what `ssh` has printed about a failed login into an error with its cause and its fix."""

from __future__ import annotations

import re
import shlex

from ..base import NoAnswerError, RefusedError
from .questions import CannotAskError, Questions
from .settings import Host


def _first(pattern: str, said: str) -> str:
    found = re.search(pattern, said)
    return found[1] if found else ""


def _changed_key(alias: str, said: str) -> RefusedError:
    key = _first(r"sent by the remote host is\s+(\S+)\.", said)
    forget = ["ssh-keygen", "-R", _first(r"[Hh]ost key for (\S+) has changed", said) or alias]
    if file := _first(r"Offending \S+ key in (.+):\d+", said):
        forget += ["-f", file]
    return RefusedError(
        f"The host key of {alias} has changed, to {key}. Someone may be listening in, so nothing "
        f"was sent. If the site has announced the new key, forget the old one with "
        f"`{shlex.join(forget)}`."
    )


def failure(host: Host, said: str, questions: Questions) -> NoAnswerError | RefusedError:
    """Why a login has failed. What is not known to be a refusal counts as no answer."""
    alias, check = host.alias, f"Check that `ssh {host.alias}` works."
    if "REMOTE HOST IDENTIFICATION HAS CHANGED" in said:
        return _changed_key(alias, said)
    if "REVOKED HOST KEY" in said or "revoked by file" in said:
        return RefusedError(f"The host key of {alias} is revoked. Ask the site about it.")
    if "Host key verification failed" in said:
        fix = "Add its key to your known hosts."
        fix = "You did not accept its key." if questions.has_declined else fix
        return RefusedError(f"{alias} is not a known host. {fix}")
    if refusal := _first(r"(\S* ?Permission denied \(.*\)|Too many authentication failures)", said):
        if questions.lacking:
            return CannotAskError(alias, questions.lacking)
        return RefusedError(f"{alias} did not let {host.user} in ({refusal.strip()}). {check}")
    # After a proxy's own complaint, `ssh` adds that the connection was closed.
    lines = [line.strip().rstrip(".") for line in said.splitlines() if line.strip()]
    why = "; ".join(line for line in lines[-3:] if "UNKNOWN port" not in line)[-400:]
    return NoAnswerError(f"Cannot reach {alias}: {why or 'it was closed'}. {check}")
