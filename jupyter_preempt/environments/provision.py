"""Prepares what a worker needs beside the bundle: a folder, an interpreter, an image, large inputs."""

from __future__ import annotations

import os
import shlex
import shutil
import sys
from collections.abc import Callable, Mapping
from pathlib import Path

from ..formats.bundle import BundleManifest
from ..formats.folder_plan import large_inputs
from ..formats.inputs import fingerprint
from ..model.records import Site, Worker, changed
from ..model.sources import Source, is_bucket, is_url
from ..model.spec import POD_VOLUME, Spec
from ..sync import data
from ..sync.storage import Storage
from ..sync.transfer_client import Meter, TransferClient
from ..transport import RefusedError, Transport
from . import site as at_site
from .wanted import PackageRequest

_DEFAULT_WORKDIR = "~/.jupyter-preempt"
Tell = Callable[[str], object]


def place_of(source: Source, manifest: BundleManifest) -> str:
    """Where a `--data` source appears in the job's working folder."""
    return os.path.normpath(os.path.join(manifest.workdir["cwd"], source.place))


def site_of(spec: Spec, transport: Transport, python: str | None = None) -> Site:
    """Find a profile's `workdir` where the transport leads, and make it if it is not there."""
    folder = spec.workdir or _DEFAULT_WORKDIR
    # Variables are expanded, as in `$SCRATCH/jobs`, and nothing else is.
    script = f"""left={shlex.quote(folder)}; left=${{left/#\\~/$HOME}}; root=
        while [[ $left =~ ^([^$]*)\\$\\{{?([A-Za-z_][A-Za-z_0-9]*)\\}}?(.*)$ ]]; do
          name=${{BASH_REMATCH[2]}}; root+=${{BASH_REMATCH[1]}}${{!name}}; left=${{BASH_REMATCH[3]}}
          [[ ${{!name}} ]] || {{ echo "$name is not set" >&2; exit 1; }}
        done
        cd && mkdir -p -m 700 -- "$root$left" && cd -- "$root$left" && test -w . && pwd -P"""
    done = transport.run(script)
    if done.status:
        raise RefusedError(
            f"Cannot use {folder} on {transport.name}: {done.err or 'it is read-only'}. "
            "Set the profile's `workdir` to a folder that you can write to and the nodes see."
        )
    root = done.out.removesuffix("\n")
    return Site(
        host=spec.host,
        control_socket=spec.control_socket,
        root=root,
        setup=spec.setup,
        python=python if spec.on_pods else None,
    )


class Provision:
    """Prepares one site for one job. Making it only looks, and `carry_out` builds and sends.

    Caches for a job with no site go into `store_root`.
    """

    def __init__(
        self,
        spec: Spec,
        manifest: BundleManifest,
        transport: Transport,
        store_root: Path,
        packages: PackageRequest | None,
        meter: Meter | None = None,
    ) -> None:
        if spec.backend == "runpod":  # The pod is the image.
            spec = changed(
                spec, image=None, workdir=spec.workdir or f"{POD_VOLUME}/jupyter-preempt"
            )
        self._spec = spec
        self._manifest = manifest
        self._transport = transport
        self._packages = packages
        self.python = self._interpreter()
        site = site_of(spec, transport, self.python) if spec.host or spec.workdir else None
        self._link = TransferClient(transport, site or Site(root=str(store_root)), meter)
        self.worker = Worker(site=site)
        self._sources = {
            source: self._locate("--data", source.origin) for source in map(Source.parse, spec.data)
        }
        self._image = spec.image and ("://" in spec.image or self._locate("--image", spec.image))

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
            raise RefusedError(
                f"--python {named}: there is no such program. Give the path of a Python 3.9 or later."
            )
        return os.path.abspath(found)

    def _locate(self, option: str, origin: str) -> Path | str:
        """A path on this machine, or as text, a URL or a path that only the site has."""
        if is_bucket(origin) and not self._spec.on_pods:
            raise RefusedError(
                f"{option} {origin}: only pods read from a bucket. Copy it to the cluster."
            )
        if is_url(origin) or is_bucket(origin):
            return origin
        if (path := Path(origin).expanduser()).exists():
            return Path(os.path.abspath(path))
        if self._spec.host and (there := data.find(self._link, origin)):
            return there
        where = f", here or on {self._spec.host}" if self._spec.host else ""
        raise RefusedError(
            f"{option} {origin}: there is no such file or folder{where}. Check the path."
        )

    def carry_out(
        self, tell: Tell, began_with: Mapping[str, str | None], bucket: Storage | None = None
    ) -> tuple[str, Worker]:
        """Build the environment and send the data. Returns the interpreter and the worker's paths.

        `began_with` has the fingerprints that the job's data had at its start.
        """
        spec, python, image = self._spec, self.python, None
        own_python = spec.on_pods or bool(spec.python and not spec.image and os.sep in python)
        if self._packages:
            python, own_python = self.interpreter_with(self._packages, tell), True
        if isinstance(self._image, Path | str):
            image = self._place(self._image, tell, bucket)[0]
        elif spec.image:
            image = self._make({"image": spec.image}, tell)
        plan, inputs, fingerprints = self._manifest.workdir, {}, {}
        for name in large_inputs(plan) if spec.host or spec.scratch else ():
            found = self._locate("The job's input", os.path.join(plan["origin"], name))
            inputs[name] = self._place(found, tell, bucket)[0]
        for source, found in self._sources.items():
            name = place_of(source, self._manifest)
            inputs[name], mark = self._place(found, tell, bucket)
            fingerprints[name] = began_with.get(name) or mark
        return python, changed(
            self.worker,
            image=image,
            inputs=inputs,
            fingerprints=fingerprints,
            bin=os.path.dirname(python) if own_python else None,
            built=python != self.python,
        )

    def interpreter_with(self, packages: PackageRequest, tell: Tell) -> str:
        """An interpreter that has these packages: the pod's own, or else one that is built."""
        return self._make(
            packages.request() | ({"reuse": "yes"} if self._spec.on_pods else {}), tell
        )

    def _make(self, request: dict[str, str], tell: Tell) -> str:
        root = self._link.site.root
        return at_site.make(self._transport, self._spec.setup, self.python, root, request, tell)

    def _place(
        self, found: Path | str, tell: Tell, bucket: Storage | None
    ) -> tuple[str, str | None]:
        """Where the worker reads it, and its fingerprint if that is known."""
        if isinstance(found, Path):
            mark = fingerprint(found)
            return data.upload(self._link, found, mark, tell) if self._spec.host else str(
                found
            ), mark
        if bucket and is_bucket(found):
            tell(f"Fetching {found}.")
            return bucket.ask("bring", found, root=self._link.site.root), None
        return data.download(self._link, found) if is_url(found) else found, None
