"""Recognises credentials, so that they become secrets and stay out of the bundle."""

from __future__ import annotations

import ast
import itertools
import os
import re
from collections.abc import Iterable, Mapping, Sequence

from ..formats.errors import PreemptError
from ..formats.secrets import TOKEN_SHAPE, is_credential
from ..runner.rewrite import names
from .plain_values import is_plain

# The user and password in an address, unless they are a template's blanks.
_IN_A_URL = re.compile(r"\w://([^\s:/@{}$<>]*:(?!%[s(])[^\s/@{}$<>]+)@")
_LOGIN = {"huggingface_hub": "HF_TOKEN", "wandb": "WANDB_API_KEY"}


class Credentials:
    """Collects a job's secrets: those named by `--secret`, and those that it recognises."""

    def __init__(self, asked: Iterable[str]) -> None:
        self.values: dict[str, str] = {}
        self.recognised: list[str] = []
        self.withheld: list[str] = []  # Cloud keys that the job would have got, were it not rented.
        for name in asked:
            if name not in os.environ:
                raise PreemptError(
                    f"--secret {name.partition('=')[0]}: no environment variable has that name. "
                    "Set it first, for example with `os.environ[NAME] = getpass.getpass()`, and "
                    "pass the name alone."
                )
            self.values[name] = os.environ[name]

    def _add(self, name: str, value: str, is_variable: bool = False) -> None:
        if self.values.get(name) == value or (value in self.values.values() and not is_variable):
            return
        name = re.sub(r"\W", "_", name, flags=re.ASCII)
        while name in self.values or (not is_variable and os.environ.get(name, value) != value):
            name += "_2"
        self.values[name] = value
        self.recognised.append(name)

    def sift(self, environment: Mapping[str, str | None]) -> dict[str, str | None]:
        """Take the credentials out of some environment variables, and return the others."""
        for name, value in environment.items():
            if value and (is_credential(name, value) or _IN_A_URL.search(value)):
                self._add(name, value, is_variable=True)
        return {n: v for n, v in environment.items() if n not in self.values or v != self.values[n]}

    def scan_text(self, text: str) -> None:
        """Find tokens of known forms, passwords in URLs, and assignments such as `API_KEY=...`."""
        for found in TOKEN_SHAPE.finditer(text):
            self._add(found.lastgroup or "SECRET", found[0])
        for login in _IN_A_URL.findall(text):
            self._add("URL_LOGIN", login)
        for name, value in re.findall(r"(\w+)=['\"]?([^\s'\"{}$()\[\]]+)", text):
            if name.isupper() and is_credential(name, value, shortest=12):
                self._add(name, value)

    def scan_command(self, command: Sequence[str]) -> None:
        """Find credentials in a command line, also as the value after an option such as `--token`."""
        self.scan_text(" ".join(command))
        for flag, value in itertools.pairwise(command):
            name = flag.lstrip("-").replace("-", "_") if flag.startswith("-") else ""
            self.scan_value(name, value)

    def scan_code(self, nodes: Iterable[ast.AST], logins_only: bool = False) -> None:
        """Find credentials in the string literals of code, or only in its calls of `login`."""
        for node in (part for tree in nodes for part in ast.walk(tree)):
            if isinstance(node, ast.Call) and names.callee_name(node) == "login":
                named = _login_arguments(node)
            elif logins_only:
                continue
            else:
                named = _named_expressions(node)
                if isinstance(node, ast.Constant) and isinstance(node.value, str):
                    self.scan_text(node.value)
            for name, expression in named:
                if isinstance(expression, ast.Constant):
                    self.scan_value(name, expression.value)

    def scan_variable(self, name: str, value: object) -> None:
        """Like `scan_value`, and also in the attributes of a config object."""
        self.scan_value(name, getattr(value, "__dict__", value) if is_plain(value) else value)

    def scan_value(self, name: object, value: object) -> None:
        """Find credentials in a variable that is a string or a small dict."""
        if isinstance(value, dict) and len(value) < 200:
            for key, item in value.items():
                if isinstance(item, str):
                    self.scan_value(key, item)
        elif isinstance(value, str) and len(value) < 4096:
            self.scan_text(value)
            if not TOKEN_SHAPE.search(value) and is_credential(str(name), value, shortest=12):
                self._add(str(name).upper(), value)

    def note(self) -> list[str]:
        """Tell the user which secrets were recognised, and which stay here."""
        notes = []
        if self.recognised:
            notes.append(
                "Treated as secret, and kept out of the bundle and the log: "
                f"{', '.join(self.recognised)}."
            )
        if self.withheld:
            notes.append(
                f"Not sent to a rented machine: {', '.join(self.withheld)}. If the job needs one, "
                "give it with --secret."
            )
        return notes


def _login_arguments(call: ast.Call) -> list[tuple[str, ast.expr]]:
    """The arguments that may be a token, each with the variable that its library looks in."""
    variable = _LOGIN.get(names.root_name(call.func) or "", "LOGIN_TOKEN")
    keys = [word.value for word in call.keywords if word.arg in ("key", "token", "password")]
    return [(variable, part) for part in (*call.args[:1], *keys)]


def _named_expressions(node: ast.AST) -> list[tuple[str, ast.expr]]:
    """The value of a keyword argument or an assignment, with the last word of each target."""
    if isinstance(node, ast.keyword):
        return [(node.arg or "", node.value)]
    if isinstance(node, ast.Assign):
        return [(re.sub(r".*\W(?=\w)|\W+$", "", ast.unparse(t)), node.value) for t in node.targets]
    return []
