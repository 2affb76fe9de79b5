"""Parsers for the values of options. Each raises ValueError with what to write instead."""

from __future__ import annotations

import contextlib
import os
import re
from collections.abc import Callable, Iterator
from typing import Any

from ..formats.key_files import OWNERS
from ..formats.run_settings import AUTO
from .sources import Source
from .spec import CLOUDS, Every, Gpus
from .units import parse_duration, parse_size

_SERVICES = {"gke": "gcp", "eks": "aws", "aks": "azure"}
_NO_ROLES = ("LOCAL_CREDENTIALS", "SERVICE_ACCOUNT", "NO_UPLOAD", "NONE")  # SkyPilot's own words.


def line(value: Any) -> str:
    """Parse one line of text that is not empty."""
    if (
        isinstance(value, (bool, list, dict))
        or not str(value).strip()
        or re.search(r"[\0\n\r]", str(value))
    ):
        raise ValueError("write one line of text")
    return str(value).strip()


def whole_number(least: int) -> Callable[[Any], int]:
    """Make a parser for integers from `least` on."""

    def parse(value: Any) -> int:
        if not re.fullmatch(r"[0-9]{1,12}", str(value).strip()) or int(value) < least:
            raise ValueError(f"write a whole number, {least} or more")
        return int(value)

    return parse


def gpus(value: Any) -> Gpus | None:
    found = re.fullmatch(r"(?:([\w.+-]+):)?([0-9]{1,4})", str(value).strip())
    if not found:
        raise ValueError("write a count, or a type and a count, such as 1 or a100:2")
    return Gpus(count=int(found[2]), type=found[1]) if int(found[2]) else None


def every(value: Any) -> Every:
    try:
        steps = str(value).strip().isdecimal()
        return (
            Every(steps=whole_number(1)(value))
            if steps
            else Every(seconds=parse_duration(str(value)))
        )
    except ValueError:
        raise ValueError("write a number of steps, such as 250, or a time, such as 5m") from None


def listed(value: Any) -> list[str]:
    """Parse one line or a list of lines."""
    return [line(item) for item in (value if isinstance(value, (list, tuple)) else [value])]


def words(value: Any) -> list[str]:
    """Parse names, given as a list or with commas."""
    return [name.strip() for item in listed(value) for name in item.split(",") if name.strip()]


def shell_lines(value: Any) -> list[str]:
    items = value if isinstance(value, list) else [value]
    if not all(isinstance(item, str) for item in items):
        raise ValueError('write a list of shell lines, such as ["module load cuda"]')
    rows = [row for item in items for row in item.replace("\r\n", "\n").split("\n") if row.strip()]
    if any("<<" in row or row.rstrip().endswith(("\\", "&&", "||")) for row in rows):
        return rows  # A row may be text, or a part of a command.
    return [f"{row} || (exit $?)" if _is_a_chain(row) else row for row in rows]


def _is_a_chain(row: str) -> bool:
    """Whether it is like `source x && conda activate y`, whose failure `set -e` would pass over.

    One that begins with a test, as in `[ -f x ] && source x`, may fail by design.
    """
    asks = r"\s*(\[|\(\(|!|(test|command|which|type|hash|grep|if|elif|while|until)\b)"
    is_whole = not re.search(r"[;#{(]\s|[;#]|\|\||[&|({]\s*$", row)
    has_its_quotes = all(row.count(quote) % 2 == 0 for quote in "'\"")
    return "&&" in row and is_whole and has_its_quotes and not re.match(asks, row)


def switch_or_path(value: Any) -> str | None:
    """Parse a path, or true to have one chosen, or false for none."""
    return (AUTO if value else None) if isinstance(value, bool) else line(value)


def host(value: Any) -> str:
    if not re.fullmatch(r"[^\s-]\S*", line(value)):
        raise ValueError("write what you would give to ssh, such as login.example.org or me@login")
    return line(value)


def host_list(value: Any) -> list[str]:
    if not (hosts := list(map(host, listed(value)))):
        raise ValueError("name at least one")
    return hosts


def script(value: Any) -> str:
    lines = shell_lines(value)
    line("\t".join(lines))  # Refuses an empty script, and null characters.
    return "\n".join(lines)


def switch(value: Any) -> bool:
    if not isinstance(value, bool):
        raise ValueError("write true or false, with no quotes")
    return value


def dollars(value: Any) -> float:
    found = re.fullmatch(
        r"\$? ?([0-9]{1,7}(?:\.[0-9]+)?|\.[0-9]+)(?: ?(?:USD|\$))?", str(value).strip()
    )
    if not (found and float(found[1])):
        raise ValueError("write a sum of dollars above zero, such as 25 or 1.50")
    return float(found[1])


def cloud(value: Any) -> str:
    name = line(value).lower()
    if name not in (*CLOUDS, *_SERVICES):
        raise ValueError(f"write one of {', '.join([*CLOUDS, *_SERVICES])}")
    return _SERVICES.get(name, name)


def machine_credentials(value: Any) -> list[str]:
    """Parse clouds' names, each of which may have a role of the user's own after a colon."""
    if isinstance(value, bool | dict):
        raise ValueError('list the clouds, as in ["gcp", "runpod"]')
    entries: dict[str, str] = {}
    for item in (word for text in words(value) for word in re.sub(r"\s*:\s*", ":", text).split()):
        name, colon, role = re.sub(
            r"^(\w+:)?arn:.*:instance-profile/(.*/)?", "aws:", item
        ).partition(":")
        name = {"k8s": "kubernetes", "ssh": "kubernetes"}.get(name.lower(), name.lower())
        if name not in OWNERS:
            raise ValueError(f"`{name}` is none of {', '.join(OWNERS)}")
        if colon and name not in ("aws", "azure", "kubernetes"):
            raise ValueError(f'SkyPilot takes no role of your own for {name}, so write "{name}"')
        if colon and (
            role.upper() in _NO_ROLES or not re.fullmatch(r"[\w+=.@/()-]+", role, re.ASCII)
        ):
            raise ValueError(
                "after the colon, write the name of an instance profile on AWS, the id of an "
                "identity on Azure, or the name of a service account on Kubernetes"
            )
        if entries.setdefault(name, colon + role) != colon + role:
            raise ValueError(f"name {name} only once")
    return [name + role for name, role in entries.items()]


def selector(value: Any) -> dict[str, str]:
    """Parse a Kubernetes node selector."""

    def pairs(key: str, given: Any) -> Iterator[str]:
        # TOML reads the dots of a key with no quotes as tables.
        for name, inner in given.items() if isinstance(given, dict) else ():
            yield from pairs(f"{key}.{name}".lstrip("."), inner)
        if not isinstance(given, dict):
            yield f"{key}={str(given).lower() if isinstance(given, bool) else given}"

    items = list(pairs("", value)) if isinstance(value, dict) else words(value)
    if not all(re.fullmatch(r"[\w./-]+ *= *[\w.-]*", item, re.ASCII) for item in items):
        raise ValueError('write labels and their values, as in { "pool" = "gpu" }')
    return dict(item.replace(" ", "").split("=") for item in items)


def taints(value: Any) -> list[str]:
    taint = r"[\w./-]+(=[\w.-]*)?(:(NoSchedule|PreferNoSchedule|NoExecute))?"
    with contextlib.suppress(ValueError):
        if all(re.fullmatch(taint, item, re.ASCII) for item in words(value)):
            return words(value)
    raise ValueError('write taints as kubectl does, as in ["team=ml:NoSchedule"]')


def address(value: Any) -> str:
    if not re.fullmatch(r"[a-z0-9+]+://[^@/]*(/.*)?", line(value)):
        raise ValueError("write an address with no password in it, such as s3://bucket/folder")
    return line(value).rstrip("/")


def web_address(value: Any) -> str:
    if not re.fullmatch(r"https?://[^\s/?#]+\S*", line(value)):
        raise ValueError("write an address that begins with https://")
    return line(value)


def torch_build(value: Any) -> str:
    text = line(value).removeprefix("+").rstrip("/")
    index, _, name = text.rpartition("/")
    if index and not re.fullmatch(r"(https?://[^\s@/?#]+|file://)(/[^\s?#]*)?", index):
        raise ValueError(
            "write an address with no password in it, such as https://download.pytorch.org/whl/cu126"
        )
    name = name.lower()
    if not re.fullmatch(r"[a-z][a-z0-9]*(\.[a-z0-9]+)*", name) or (
        name.startswith("cu") and not re.fullmatch(r"cu\d{3}(\..*)?|cu(?!da)[a-z].*", name)
    ):
        raise ValueError(
            "write pypi, a build such as cu126 or cpu, or the address of an index that ends in one"
        )
    return text if index else name


def identifier(value: Any) -> str:
    if not re.fullmatch(r"\w[\w.-]*", line(value), re.ASCII):
        raise ValueError("write its id or its name")
    return line(value)


def globs(value: Any) -> list[str]:
    """Parse patterns, which must be inside the job's folder."""
    patterns = [os.path.normpath(pattern) for pattern in listed(value)]
    if any(pattern.split("/")[0] in ("", ".", "..", "~") for pattern in patterns):
        raise ValueError("write a pattern inside the job's folder, such as 'out/*.safetensors'")
    return patterns


def path(value: Any) -> str:
    return os.path.abspath(os.path.expanduser(line(value)))


def image(value: Any) -> str:
    return path(value) if os.path.exists(line(value)) else line(value)


def data(value: Any) -> list[str]:
    return [Source.parse(text).absolute() for text in listed(value)]


def environment(value: Any) -> dict[str, str]:
    if isinstance(value, dict):
        value = [f"{k}={str(v).lower() if isinstance(v, bool) else v}" for k, v in value.items()]
    items = [str(item) for item in (value if isinstance(value, (list, tuple)) else [value])]
    if not all(re.match(r"[A-Za-z_]\w*=[^\0]*\Z", item, re.ASCII) for item in items):
        raise ValueError("write NAME=VALUE")
    return dict(item.split("=", 1) for item in items)


def size(value: Any) -> int:
    return parse_size(str(value))


def duration(value: Any) -> float:
    return parse_duration(str(value))
