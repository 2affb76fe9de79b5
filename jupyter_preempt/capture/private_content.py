"""Tells by its content that a file holds a credential, and so is not to be sent unasked."""

from __future__ import annotations

import contextlib
import os
import re
from collections.abc import Collection, Iterable, Iterator
from pathlib import Path

from ..formats.secrets import TOKEN_SHAPE, is_credential

_LARGEST_PARSED = 1 << 20
_SHORTEST = 12  # A shorter value may well be an ordinary word.
_TOKEN_STARTS = b"hf_", b"gh", b"github_pat_", b"AKIA", b"sk-"
_LAST_WORD = r"secret|passw(?:or)?d|(?:api|access|secret|private|account|application)[_-]?key"
_A_VARIABLE = re.compile(rf"({_LAST_WORD}|token)$", re.IGNORECASE)
# Data sets have fields such as "sample_token", so in JSON a token needs a word that says more.
_ASSIGNMENT = re.compile(
    rf"(?:(?:{_LAST_WORD}|(?:auth|access|api|session|refresh)[_-]?token|(?-i:TOKEN))['\"]?\]?|token)"
    r"[ \t]*[=:][ \t]*(?:(['\"])([^\s'\"<{$%][^\s'\"{]{7,})\1|([\w+/=!@~-]{8,})(?=[\s;]|$))",
    re.IGNORECASE,
)
_WORDS = b"secret", b"passw", b"key", b"token"
_KEYS_TABLE = re.compile(
    r"[^\n]*\bSecret access key[\"\r]*[,\n]"
)  # As Amazon's console exports it.
_AWS_FILES = {
    "AWS_SHARED_CREDENTIALS_FILE": "~/.aws/credentials",
    "AWS_CONFIG_FILE": "~/.aws/config",
}


def own_credentials(secrets: Iterable[str]) -> set[bytes]:
    """The values of the credentials in this environment, and of the variables named `secrets`."""
    values = {os.environ.get(name, "") for name in secrets}
    values |= {v for n, v in os.environ.items() if _A_VARIABLE.search(n) and is_credential(n, v)}
    for variable, default in _AWS_FILES.items():
        with contextlib.suppress(OSError):
            path = Path(os.path.expanduser(os.environ.get(variable, default)))
            values.update(_assigned_in(path.read_text(errors="replace"), is_code=False))
    return {os.fsencode(value) for value in values if len(value) >= _SHORTEST}


def holds_a_credential(file: Path, known: Collection[bytes]) -> bool:
    """Whether a file has a `known` value in it, a key or token of a known form, or assigns one."""
    is_small = file.stat().st_size <= _LARGEST_PARSED
    content = file.read_bytes() if is_small or known else b""
    if any(value in content for value in known):
        return True
    if not is_small or b"\0" in content:
        return is_small and b"PRIVATE KEY-----" in content
    text, lower = content.decode(errors="replace"), content.lower()
    if "PRIVATE KEY-----" in text or _KEYS_TABLE.match(text):
        return True
    if any(start in content for start in _TOKEN_STARTS) and TOKEN_SHAPE.search(text):
        return True
    is_worth_a_search = any(word in lower for word in _WORDS)
    return is_worth_a_search and any(map(_is_opaque, _assigned_in(text, file.suffix == ".py")))


def _assigned_in(text: str, is_code: bool) -> Iterator[str]:
    """The values that are given to names of credentials. In code, a bare word is a variable."""
    for _, quoted, bare in _ASSIGNMENT.findall(text):
        if quoted or not is_code:
            yield quoted or bare


def _is_opaque(value: str) -> bool:
    """Placeholders such as `YOUR_API_KEY`, paths and numbers are not."""
    if re.match(r"(~|\.\.?)/|/[a-z]{3,}/", value) or not re.search(r"[A-Za-z]", value):
        return False
    is_mixed = len(value) >= 20 and value not in (value.lower(), value.upper())
    return is_mixed or bool(re.search(r"\d", value))
