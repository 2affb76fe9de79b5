"""Settles what a worker needs beside the bundle: a folder, an interpreter, an image, large inputs."""

from __future__ import annotations

import os
import shlex
import shutil
import sys
from collections.abc import Callable
from pathlib import Path

from ..backends.slurm.script import read_template
from ..environments import site as at_site
from ..environments import wanted
from ..model.records import Site, Worker
from ..model.sources import Source, is_url
from ..model.spec import Spec
from ..runner.bundle import Manifest
from ..runner.disk.inputs import fingerprint
from ..runner.formats import PreemptError
from ..store.jobs import Store
from ..supervisor.targets import transport_to
from ..sync import data
from ..sync.link import Link

_DEFAULT_WORKDIR = "~/.jupyter-preempt"
Tell = Callable[[str], object]


class Provision:
    """Making one only looks. `carry_out` builds and sends."""

    def __init__(
        self, store: Store, spec: Spec, manifest: Manifest, environment: dict[str, str]
    ) -> None:
        self._spec = spec
        self._manifest = manifest
        self._transport = transport_to(store, spec.host, spec.control_socket, environment)
        site = self._site() if spec.host or spec.workdir else None
        self._link = Link(self._transport, site or Site(root=str(store.home)))
        self.worker = Worker(site=site, template=read_template(spec))
        self.notes: list[str] = []
        self.python = self._interpreter()
        self.packages = self._packages()
        self._sources = {
            source: self._locate("--data", source.origin) for source in map(Source.parse, spec.data)
        }
        self._image = spec.image and ("://" in spec.image or self._locate("--image", spec.image))
        if spec.host:
            self.notes.append(
                f"Of this folder, {spec.host} gets the files that the code names. --include and "
                "--data add others."
            )

    def _site(self) -> Site:
        spec, folder = self._spec, self._spec.workdir or _DEFAULT_WORKDIR
        # Variables are expanded, as in `$SCRATCH/jobs`, and nothing else is.
        script = f"""left={shlex.quote(folder)}; left=${{left/#\\~/$HOME}}; root=
            while [[ $left =~ ^([^$]*)\\$\\{{?([A-Za-z_][A-Za-z_0-9]*)\\}}?(.*)$ ]]; do
              name=${{BASH_REMATCH[2]}}; root+=${{BASH_REMATCH[1]}}${{!name}}; left=${{BASH_REMATCH[3]}}
              [[ ${{!name}} ]] || {{ echo "$name is not set" >&2; exit 1; }}
            done
            cd && mkdir -p -m 700 -- "$root$left" && cd -- "$root$left" && test -w . && pwd -P"""
        done = self._transport.run(script)
        if done.status:
            raise PreemptError(
                f"Cannot use {folder} on {self._transport.name}: {done.err or 'it is read-only'}. "
                "Set the profile's `workdir` to a folder that you can write to and the nodes see."
            )
        root = done.out.removesuffix("\n")
        return Site(host=spec.host, control_socket=spec.control_socket, root=root, setup=spec.setup)

    def _interpreter(self) -> str:
        """The one that starts the job. Under --image, --python names another, inside the image."""
        spec = self._spec
        named = None if spec.image else spec.python
        if spec.host or (named and spec.setup and spec.requirements):
            return at_site.find_python(self._transport, spec.setup, named)
        if named is None:
            return sys.executable
        path = os.path.expanduser(named)
        if spec.setup:  # Its lines may put the interpreter on the PATH.
            return os.path.abspath(path) if os.sep in path else path
        if not (found := shutil.which(path)):
            raise PreemptError(
                f"--python {named}: there is no such program. Give the path of a Python 3.9 or later."
            )
        return os.path.abspath(found)

    def _packages(self) -> wanted.Wanted | None:
        spec, imports = self._spec, self._manifest.imports
        if spec.requirements:
            if spec.image:
                raise PreemptError(
                    "An image has its own packages. Choose one of --image and --requirements."
                )
            return wanted.from_file(Path(spec.requirements), elsewhere=bool(spec.host))
        if spec.python or spec.image or self._manifest.prepare:
            return None
        on_gpu = spec.gpus is not None and spec.backend != "local"
        swap = on_gpu and "torch" in imports and wanted.has_cpu_torch()
        if not (spec.host or swap):
            return None
        packages = wanted.from_imports(imports, on_gpu)
        self.notes += packages.notes
        self.notes += [
            "torch here is a CPU build. The job gets the GPU build of that version."
        ] * swap
        return packages

    def _locate(self, option: str, origin: str) -> Path | str:
        """A path on this machine, or as text, a URL or a path that only the site has."""
        if is_url(origin):
            return origin
        if (path := Path(origin).expanduser()).exists():
            return Path(os.path.abspath(path))
        if self._spec.host and (there := data.find(self._link, origin)):
            return there
        where = f", here or on {self._spec.host}" if self._spec.host else ""
        raise PreemptError(
            f"{option} {origin}: there is no such file or folder{where}. Check the path."
        )

    def carry_out(self, tell: Tell) -> tuple[str, Worker]:
        """The interpreter, and the rest."""
        spec, python, image = self._spec, self.python, None
        own_python = bool(spec.python and not spec.image and os.sep in python)
        if self.packages:
            request = {
                n: getattr(self.packages, n) for n in ("requirements", "constraints", "conda")
            }
            python, own_python = f"{self._make(request, tell)}/bin/python", True
        if spec.image:
            found = self._image
            image = (
                self._place(found, tell)[0]
                if isinstance(found, Path | str)
                else self._make({"image": spec.image}, tell)
            )
        plan, inputs, fingerprints = self._manifest.workdir, {}, {}
        for name in plan.get("large", plan["in_place"]) if spec.host or spec.scratch else ():
            found = self._locate("The job's input", os.path.join(plan["origin"], name))
            inputs[name] = self._place(found, tell)[0]
        for source, found in self._sources.items():
            name = os.path.normpath(os.path.join(plan["cwd"], source.place))
            inputs[name], fingerprints[name] = self._place(found, tell)
        folder = os.path.dirname(python) if own_python else None
        fields = {
            "image": image,
            "inputs": inputs,
            "fingerprints": fingerprints,
            "bin": folder,
            "built": bool(self.packages),
        }
        return python, self.worker.model_copy(update=fields)

    def _make(self, request: dict[str, str], tell: Tell) -> str:
        root = self._link.site.root
        return at_site.make(self._transport, self._spec.setup, self.python, root, request, tell)

    def _place(self, found: Path | str, tell: Tell) -> tuple[str, str | None]:
        """Where the worker reads it, and its fingerprint if that is known."""
        if isinstance(found, str):
            return data.download(self._link, found) if is_url(found) else found, None
        mark = fingerprint(found)
        return data.upload(self._link, found, mark, tell) if self._spec.host else str(found), mark
