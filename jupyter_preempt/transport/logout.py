"""Keeps processes alive on a host whose logind ends all of a login's at the logout.

A session of their own does not save them there. A scope under the user's own systemd does, for as
long as that runs: while the user has any login, or for good with lingering.
"""

from __future__ import annotations

from collections.abc import Sequence

from .base import Transport

_KILLS = (
    '[ "$(busctl get-property org.freedesktop.login1 /org/freedesktop/login1 '
    'org.freedesktop.login1.Manager KillUserProcesses 2>/dev/null </dev/null)" = "b true" ]'
)
_SCOPE = "systemd-run --user --scope --quiet"
_HAS_SCOPES = f"{_SCOPE} true >/dev/null 2>&1 </dev/null"
_LINGERS = '[ "$(loginctl show-user "$(id -u)" -p Linger 2>/dev/null)" = Linger=yes ]'


def outliving_the_login(words: Sequence[str]) -> list[str]:
    """The command that runs these words so that what they leave running survives the logout."""
    script = f'if {_KILLS} && {_HAS_SCOPES}; then exec {_SCOPE} "$@"; fi; exec "$@"'
    return ["/bin/sh", "-c", script, "sh", *words]


def ends_jobs_at_logout(host: Transport) -> bool:
    """Whether even such a command's processes would end. By default root's are spared."""
    script = f'{_KILLS} && [ "$(id -u)" != 0 ] && ! {{ {_LINGERS} && {_HAS_SCOPES}; }}'
    return host.run(script).status == 0
