"""The words for `ssh`: the few of the user's settings, which `ssh -G` gives, that we override."""

from __future__ import annotations

import re
import subprocess
from dataclasses import dataclass

from ..base import NoAnswerError, RefusedError
from . import PodAccess

_DESTINATION = re.compile(r"(?:ssh://)?(?:(.+)@)?(?:\[(.+)\]|([^:]+))(?::(\d+))?")
_LONGEST_ROUTE = 8
_MASTER = {
    "ControlPersist": "no",
    "RemoteCommand": "none",
    "PermitLocalCommand": "no",
    "LogLevel": "INFO",
    # The host may be a stranger's, and the user's own `ssh` needs the forwarded ports.
    "ForwardAgent": "no",
    "ForwardX11": "no",
    "ClearAllForwardings": "yes",
    "Tunnel": "no",
    # Their product also limits each wait of a login, such as for a tap on a phone.
    "ServerAliveInterval": "15",
    "ServerAliveCountMax": "8",
}
# An `ssh` that is too old for one of these refuses the option, and `ssh -G` does not list it.
_IF_LISTED = {"ForkAfterAuthentication": "no"}


@dataclass(frozen=True)
class Host:
    """How to open a master connection to one host."""

    alias: str
    user: str
    words: list[str]  # What follows `ssh -M -N -S PATH`.
    version: tuple[int, int]  # Of OpenSSH on this machine.


def _parts(destination: str) -> tuple[list[str], str]:
    if not (found := _DESTINATION.fullmatch(destination)):
        return [], destination
    options = [*(["-l", found[1]] if found[1] else []), *(["-p", found[4]] if found[4] else [])]
    return options, found[2] or found[3]


def words_for(destination: str) -> list[str]:
    """The last words of `ssh` for an alias or `[USER@]HOST[:PORT]`."""
    options, alias = _parts(destination)
    return [*options, "--", alias]


def _ssh(words: list[str], environment: dict[str, str]) -> subprocess.CompletedProcess[str]:
    try:
        return subprocess.run(
            ["ssh", *words],
            env=environment,
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
            errors="surrogateescape",
            timeout=120,
        )
    except FileNotFoundError:
        raise RefusedError("`ssh` is not on the PATH. Install OpenSSH's client.") from None
    except subprocess.TimeoutExpired:
        raise NoAnswerError("`ssh -G` hangs. Check the `Match exec` lines of its config.") from None


def _settings(destination: str, environment: dict[str, str]) -> dict[str, str]:
    done = _ssh(["-G", *words_for(destination)], environment)
    if done.returncode:
        said = " ".join(done.stderr.split())[-500:].rstrip(".")
        if "resolve host" in said:  # With CanonicalizeHostname, and no network.
            raise NoAnswerError(f"Cannot reach {destination}: {said}.")
        raise RefusedError(f"`ssh` refuses its settings for {destination}: {said}. Mend that.")
    return {
        name: value for name, _, value in (line.partition(" ") for line in done.stdout.splitlines())
    }


def _refuse_a_circle(destination: str, jumps: str | None, environment: dict[str, str]) -> None:
    """`ssh` would start itself without end."""
    for _ in range(_LONGEST_ROUTE):
        if not jumps:
            return
        jumps = _settings(jumps.split(",")[0], environment).get("proxyjump")
    raise RefusedError(f"The ProxyJump of {destination} goes in a circle. Mend ~/.ssh/config.")


def _quoted(*paths: str) -> str:
    escapes = str.maketrans({"\\": "\\\\", '"': '\\"', "%": "%%"})
    return " ".join(f'"{path.translate(escapes)}"' for path in paths)


def _for_pod(pod: PodAccess, theirs: dict[str, str]) -> dict[str, str]:
    # `ssh -G` puts a blank between two files, and does not quote one inside a name.
    files = re.split(r" (?=[/~])", theirs.get("userknownhostsfile", "none"))
    known = [] if pod.rented or files == ["none"] else files
    is_strict = theirs.get("stricthostkeychecking") == "true" and not pod.rented
    ours = {
        "UserKnownHostsFile": _quoted(pod.pins, *known),
        "StrictHostKeyChecking": "yes" if is_strict else "accept-new",
    }
    if pod.rented:
        ours |= {
            "GlobalKnownHostsFile": "/dev/null",
            "UpdateHostKeys": "no",
            "GSSAPIDelegateCredentials": "no",
        }
    if pod.identity:
        ours |= {
            "IdentityFile": _quoted(pod.identity),
            "IdentitiesOnly": "yes",
            "IdentityAgent": "none",
            "PubkeyAuthentication": "yes",
            "PreferredAuthentications": "publickey",
        }
    return ours


def _overrides(theirs: dict[str, str], pod: PodAccess | None) -> dict[str, str]:
    ours = _MASTER | {name: value for name, value in _IF_LISTED.items() if name.lower() in theirs}
    if ciphers := theirs.get("ciphers"):  # Processors have instructions for AES-GCM.
        ours["Ciphers"] = ",".join(sorted(ciphers.split(","), key=lambda name: "gcm" not in name))
    if theirs.get("stricthostkeychecking") == "false":  # That would let a changed key pass.
        ours["StrictHostKeyChecking"] = "accept-new"
    # Through a proxy, the limit would also count the time in which a jump host asks for a code.
    if not theirs.keys() & {"proxyjump", "proxycommand"}:
        limit = theirs.get("connecttimeout", "")
        seconds = int(limit) if limit.isdecimal() and int(limit) else 30
        ours["ConnectTimeout"] = str(min(seconds, 10) if pod else seconds)
    return ours | (_for_pod(pod, theirs) if pod else {})


def look_up(destination: str, pod: PodAccess | None, environment: dict[str, str]) -> Host:
    """Ask `ssh` how it would reach a destination."""
    theirs = _settings(destination, environment)
    _refuse_a_circle(destination, theirs.get("proxyjump"), environment)
    found = re.search(r"OpenSSH_(\d+)\.(\d+)", _ssh(["-V"], environment).stderr)
    options = [f"-o{name}={value}" for name, value in _overrides(theirs, pod).items()]
    return Host(
        alias=_parts(destination)[1],
        user=theirs.get("user", "you"),
        words=[*options, *words_for(destination)],
        version=(int(found[1]), int(found[2])) if found else (0, 0),
    )
