"""Answers what `ssh` asks during one login: from memory, or by asking the user."""

from __future__ import annotations

import re

from ..base import LoginNeededError
from . import User
from .settings import Host

_PASSPHRASE = re.compile(r"Enter passphrase for key '(.*)': ")
_PASSWORD = re.compile(r"[^(\s].*@\S+'s password: ")
_YES_OR_NO = re.compile(r"(The authenticity of host|Warning: the|Please type) .*yes.*", re.DOTALL)
# Since this version a server's own question begins with "(user@host)". Before it, a server could
# word one like those above, and be sent a secret that is meant for another.
_MARKS_THE_SERVERS = (8, 5)


class CannotAskError(LoginNeededError):
    """Signing in needs an answer from the user, who cannot be asked."""

    def __init__(self, host: str, what: str) -> None:
        super().__init__(
            f"The login to {host} needs {what}. Run any `preempt` command for it in a notebook or a "
            "terminal, and you are asked."
        )


class Questions:
    """The questions of one login. `secrets` has the passphrases and passwords of earlier ones."""

    def __init__(self, host: Host, user: User | None, secrets: dict[str, str]) -> None:
        self._host = host
        self._user = user
        self._secrets = secrets
        self._given: dict[str, str] = {}
        self.lacking: str | None = None  # A passphrase that nobody was there to give.
        self.has_asked = False
        self.has_declined = False  # The user has said no to a host key.
        self.needs_the_user = False  # Another login would, too.

    def answer(self, question: str, hint: str, heading: str) -> str:
        """`hint` is SSH_ASKPASS_PROMPT, and `heading` what `ssh` has printed before the question."""
        if hint == "none":  # It waits for the touch of a hardware key, and not for an answer.
            self.needs_the_user = True
            self.tell(question)
            return ""
        if hint == "confirm":
            self.needs_the_user = True
            return self._confirm(f"{heading}{question} (yes/no) ", "a confirmation")
        if _YES_OR_NO.fullmatch(question):
            answer = self._confirm(heading + question, "its host key to be confirmed")
            self.has_declined = answer == "no"
            return answer
        key = _PASSPHRASE.fullmatch(question)
        can_keep = (key or _PASSWORD.fullmatch(question)) and (
            self._host.version >= _MARKS_THE_SERVERS
        )
        if question in self._given:  # The last answer was wrong.
            self._secrets.pop(question, None)
        if question in self._secrets:
            answer = self._secrets[question]
        elif key and not self._user:  # `ssh` goes on to the next key.
            self.lacking = self.lacking or f"the passphrase of {key[1]}"
            return ""
        else:
            answer = self._ask(heading + question, False, "a password or a code")
        if can_keep:
            self._given[question] = answer
        else:
            self.needs_the_user = True
        return answer

    def tell(self, text: str) -> None:
        if self._user and text:
            self._user.tell(text)

    def keep(self) -> None:
        """Remember the secrets of a login that has worked, so that a lost connection heals unasked."""
        self._secrets.update({text: answer for text, answer in self._given.items() if answer})

    def _confirm(self, question: str, what: str) -> str:
        answer = self._ask(question, True, what).strip()
        if answer.startswith("SHA256:"):  # `ssh` compares it with the key's fingerprint.
            return answer
        return "yes" if answer.lower() in ("y", "yes") else "no"

    def _ask(self, question: str, echo: bool, what: str) -> str:
        if not self._user:
            raise CannotAskError(self._host.alias, what)
        self.has_asked = True
        return self._user.ask(question, echo)
