"""Signs in: with the agent, key files, one-time codes or a password, as the server demands."""

from __future__ import annotations

import contextlib
import functools
import os
from collections.abc import Callable, Iterator
from pathlib import Path

import paramiko

from ..base import LoginNeededError, NoAnswerError, RefusedError
from .config import Host

Ask = Callable[[str, bool], str]  # The question, and whether the answer may be shown.
_TRIES = 3
_KINDS = (paramiko.Ed25519Key, paramiko.ECDSAKey, paramiko.RSAKey)


class CannotAskError(LoginNeededError):
    """Signing in needs an answer from the user, who cannot be asked."""

    def __init__(self, host: str, what: str) -> None:
        super().__init__(
            f"The login to {host} needs {what}. Run any `preempt` command for it in a notebook or a "
            "terminal, and you are asked."
        )


class Credentials:
    """Keeps unlocked keys and passwords, in memory, so that a lost connection heals unasked."""

    def __init__(self) -> None:
        self._unlocked: dict[Path, paramiko.PKey] = {}
        self._passwords: dict[tuple[str, str], str] = {}

    def sign_in(self, transport: paramiko.Transport, host: Host, ask: Ask | None) -> None:
        needs: list[str] = []
        ways = {
            "publickey": self._with_keys(transport, host, ask, needs),
            "keyboard-interactive": self._with_codes(transport, host, ask, needs),
            "password": self._with_password(transport, host, ask, needs),
        }
        allowed: list[str] = []
        attempt: Callable[[], list[str]] | None = functools.partial(transport.auth_none, host.user)
        while attempt and transport.is_active():
            try:
                allowed = attempt() or allowed  # After one of two factors: those that may follow.
            except paramiko.BadAuthenticationType as error:
                allowed = error.allowed_types
            except paramiko.AuthenticationException:
                pass
            if transport.is_authenticated():
                return
            attempt = next((step for way in ways if way in allowed for step in ways[way]), None)
        if needs:
            raise CannotAskError(host.alias, needs[0])
        if not allowed:
            raise NoAnswerError(f"{host.alias} closed the connection.")
        raise RefusedError(
            f"{host.alias} did not let {host.user} in. It accepts: {', '.join(allowed)}. Check that "
            f"`ssh {host.alias}` works. If it needs more than a key, a password or a code, set "
            "`control-socket = true` in the profile."
        )

    def _with_keys(
        self, transport: paramiko.Transport, host: Host, ask: Ask | None, needs: list[str]
    ) -> Iterator[Callable[[], list[str]]]:
        if host.agent not in (None, "none", "SSH_AUTH_SOCK"):
            os.environ["SSH_AUTH_SOCK"] = os.path.expanduser(os.path.expandvars(host.agent))
        named = {path: _public_part(path) for path in host.keys if path.is_file()}
        held: list[paramiko.PKey] = []
        with contextlib.suppress(paramiko.SSHException, OSError):
            held = [] if host.agent == "none" else list(paramiko.Agent().get_keys())
        held.sort(key=lambda key: key.get_base64() not in named.values())
        for key in held:
            if not host.only_those_keys or key.get_base64() in named.values():
                yield functools.partial(transport.auth_publickey, host.user, key)
        for path, public in named.items():
            if public not in [key.get_base64() for key in held] and (
                own := self._key(path, ask, needs)
            ):
                yield functools.partial(transport.auth_publickey, host.user, own)

    def _key(self, path: Path, ask: Ask | None, needs: list[str]) -> paramiko.PKey | None:
        key = self._unlocked.get(path)
        try:
            key = key or _load(path, None)
        except paramiko.PasswordRequiredException:
            needs += [] if ask else [f"the passphrase of {path}"]
            for _ in range(_TRIES):
                passphrase = ask and ask(f"Passphrase for {path} (Enter skips it): ", False)
                if not passphrase:
                    break
                if key := _load(path, passphrase):
                    self._unlocked[path] = key
                    break
        with contextlib.suppress(OSError, ValueError):
            if key and (certificate := Path(f"{path}-cert.pub")).exists():
                key.load_certificate(str(certificate))
        return key

    def _with_codes(
        self, transport: paramiko.Transport, host: Host, ask: Ask | None, needs: list[str]
    ) -> Iterator[Callable[[], list[str]]]:
        def answer(title: str, instructions: str, prompts: list[tuple[str, bool]]) -> list[str]:
            assert ask
            heading = "".join(f"{text}\n" for text in (title, instructions) if text)
            return [
                ask(f"{heading}({host.user}@{host.alias}) {text}", echo) for text, echo in prompts
            ]

        needs += [] if ask else ["a password or a code"]
        for _ in range(_TRIES if ask else 0):
            yield functools.partial(transport.auth_interactive, host.user, answer)

    def _with_password(
        self, transport: paramiko.Transport, host: Host, ask: Ask | None, needs: list[str]
    ) -> Iterator[Callable[[], list[str]]]:
        account = host.user, host.name
        if account in self._passwords:
            yield lambda: transport.auth_password(
                host.user, self._passwords[account], fallback=False
            )
            del self._passwords[account]
        needs += [] if ask else ["a password"]
        for _ in range(_TRIES):
            if not (password := ask and ask(f"Password of {host.user}@{host.alias}: ", False)):
                return
            self._passwords[account] = password
            yield functools.partial(transport.auth_password, host.user, password, fallback=False)
            del self._passwords[account]


def _public_part(path: Path) -> str | None:
    with contextlib.suppress(OSError, IndexError, ValueError):
        return (path if path.suffix == ".pub" else Path(f"{path}.pub")).read_text().split()[1]
    return None


def _load(path: Path, passphrase: str | None) -> paramiko.PKey | None:
    for kind in _KINDS:
        try:
            return kind.from_private_key_file(str(path), passphrase)
        except paramiko.PasswordRequiredException:
            raise
        except Exception:  # A key of another kind fails in many ways.
            continue
    return None
