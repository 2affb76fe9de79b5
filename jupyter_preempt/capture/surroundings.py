"""What a cell needs besides variables: files, environment variables and secrets."""

from __future__ import annotations

import os
import re
from collections.abc import Iterable, Mapping
from pathlib import Path

import psutil

from ..model.cloud_keys import cloud_keys_among
from ..model.spec import Spec
from .contents import Contents
from .credentials import Credentials
from .files import Files, named_in
from .modules import LocalModules


def gather_files(
    files: Files, contents: Contents, modules: LocalModules, include: Iterable[str]
) -> None:
    """Add the user's modules to `files`, and whatever the job's code and values name as a path."""
    cwds = {files.cwd, *(Path(s.run.cwd) for s in contents.statements if s.run and s.run.cwd)}
    for folder in cwds:
        files.visit(folder)
    for pattern in include:
        files.include(pattern)
    for file in modules.files:
        files.copy(file)
    texts = named_in([*contents.trees, *modules.trees])
    for inspection in contents.inspections:
        held = inspection.packer.objects_of(lambda kind: issubclass(kind, str | Path))
        blobs = [value for _, value, _ in inspection.packer.flat.values()]
        held += [item for value in blobs if type(value) in (list, tuple) for item in value[:1]]
        texts.update(str(value) for value in held if isinstance(value, str | Path))
    files.find(texts, sorted(cwds))


def environment(
    contents: Contents, spec: Spec, inherited: Mapping[str, str], may_be_rented: bool
) -> tuple[Credentials, dict[str, str | None]]:
    """Find the job's secrets, and the other environment variables that the user has set.

    A rented machine gets the user's cloud keys only if the job's code or options name them.
    """
    credentials = Credentials(spec.secret)
    statements = contents.history.statements
    credentials.values = {**inherited, **credentials.values}
    current = os.environ
    original = psutil.Process().environ()
    changed = {
        n: current.get(n)
        for n in sorted({*current, *original})
        if current.get(n) != original.get(n)
    }
    typed = set(re.findall(r"\w+", "\n".join(s.text for s in statements if "env" in s.text)))
    if may_be_rented:
        named = {*named_in(contents.trees), *spec.secret, *spec.env}
        own = cloud_keys_among([*current, *changed]) - named
        credentials.withheld = sorted(own & (changed.keys() | typed) & current.keys())
        changed, typed = {n: value for n, value in changed.items() if n not in own}, typed - own
    env = credentials.sift({**changed, **spec.env})
    credentials.sift(
        {n: current[n] for n in sorted((named_in(contents.trees) | typed) & current.keys())}
    )
    credentials.scan_code(contents.trees)
    logins = [node for s in statements if "login" in s.text for node in s.nodes]
    credentials.scan_code(logins, logins_only=True)
    for name in sorted(contents.transfer.main.from_kernel | contents.inputs):
        credentials.scan_variable(name, contents.values.variables[name])
    return credentials, {n: value for n, value in env.items() if n in typed or n in spec.env}
