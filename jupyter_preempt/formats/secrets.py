"""Recognises credentials, and keeps the values of secrets out of everything that is written."""

from __future__ import annotations

import os
import re
from collections.abc import Iterable, Mapping
from typing import Any

from .errors import PreemptError

SHORTEST = 4  # A shorter value would match all over ordinary text.
_PLACEHOLDER = re.compile(r"<secret:(\w+)>")
_NAME = re.compile(
    r"(^|_)(TOKEN|SECRET|PASSWORD|PASSWD|CREDENTIALS?|API_?KEY|ACCESS_KEY|ACCOUNT_KEY|CONNECTION_STRING|PRIVATE_KEY)($|_(?!(FILE|PATH|DIR|URL|IDS?|LIMIT)$))",
    re.IGNORECASE,
)
# Each with the variable that its service's library looks in.
_SHAPES = {
    "HF_TOKEN": r"hf_[A-Za-z0-9]{16,}",
    "GITHUB_TOKEN": r"gh[pousr]_[A-Za-z0-9]{20,}|github_pat_\w{20,}",
    "AWS_ACCESS_KEY_ID": r"AKIA[A-Z0-9]{16}",
    "API_KEY": r"sk-[\w-]{20,}",
}
TOKEN_SHAPE = re.compile(
    r"\b(?:" + "|".join(f"(?P<{n}>{shape})" for n, shape in _SHAPES.items()) + ")"
)


def is_credential(name: str, value: str, shortest: int = 6) -> bool:
    """Whether a value looks like a credential.

    `pad_token = "<pad>"` and `TOKEN_FILE=/etc/t` do not.
    """
    opaque = len(value) >= shortest and not re.search(r"\s|^[<\[/~]", value)
    return bool(TOKEN_SHAPE.search(value) or (opaque and _NAME.search(name)))


class Secrets:
    """Swaps each secret's value for `<secret:NAME>`, and back."""

    def __init__(self, values: Mapping[str, str] | None = None) -> None:
        self.values = dict(values or {})
        self._names = {value: name for name, value in self.values.items() if len(value) >= SHORTEST}
        longest_first = sorted(self._names, key=len, reverse=True)
        self._pattern = re.compile("|".join(map(re.escape, longest_first)))
        self.encoded = [os.fsencode(value) for value in longest_first]

    @classmethod
    def from_environment(cls, names: Iterable[str]) -> Secrets:
        missing = [name for name in names if name not in os.environ]
        if missing:
            raise PreemptError(
                f"This job needs the secret {', '.join(missing)}. Set it in the environment."
            )
        return cls({name: os.environ[name] for name in names})

    def __bool__(self) -> bool:
        return bool(self._names)

    def hide(self, text: str) -> str:
        if not self._names:
            return text
        return self._pattern.sub(lambda found: f"<secret:{self._names[found[0]]}>", text)

    def hide_within(self, value: Any) -> Any:
        """A value for JSON, with the secrets hidden in all of its keys and strings."""
        if not self._names:
            return value
        if isinstance(value, dict):
            return {self.hide_within(key): self.hide_within(item) for key, item in value.items()}
        if isinstance(value, (list, tuple)):
            return [self.hide_within(item) for item in value]
        return self.hide(value) if isinstance(value, str) else value

    def reveal(self, text: str) -> str:
        return _PLACEHOLDER.sub(lambda found: self.values.get(found[1], found[0]), text)

    def hide_bytes(self, data: bytes) -> bytes:
        return os.fsencode(self.hide(os.fsdecode(data))) if self._names else data

    def unfinished(self, data: bytes) -> int:
        """How many bytes at the end of `data` could be the start of a secret."""
        return max(
            (n for v in self.encoded for n in range(1, len(v)) if data.endswith(v[:n])), default=0
        )
