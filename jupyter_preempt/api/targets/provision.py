"""Prepares a job's worker at the submit. A pod is only planned: it is prepared once it exists."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping
from pathlib import Path

from ...backends import backend_named
from ...backends.base import Client
from ...backends.slurm.script import read_template
from ...environments import wanted
from ...environments.provision import Provision, Tell, place_of
from ...formats.bundle import BundleManifest
from ...formats.errors import PreemptError
from ...formats.inputs import fingerprint
from ...model.records import Place, Worker, changed
from ...model.sources import Source, is_bucket, is_url
from ...model.spec import Spec
from ...sync import storage


class WorkerPreparation:
    """Plans the environment and the inputs for one profile. Nothing changes until `ready`."""

    def __init__(self, job_id: str, spec: Spec, manifest: BundleManifest, client: Client) -> None:
        self._spec = spec
        self._manifest = manifest
        self._client = client
        backend = backend_named(spec.backend)
        self.packages = wanted.for_job(spec, manifest, lambda: backend.gpu_types(spec, client))
        self.notes = list(self.packages.notes) if self.packages else []
        if spec.torch_build and wanted.has_own_packages(spec, manifest):
            self.notes.append(
                "--torch-build has no effect, because the job's packages come from its --python, "
                "--requirements, --image or project."
            )
        if spec.away:
            self.notes.append(
                f"Of this folder, {spec.host or 'the pod'} gets the files that the code names. "
                "--include and --data add others."
            )
        self._provision = (
            None
            if spec.on_pods
            else Provision(spec, manifest, client.reach(spec), client.folder, self.packages)
        )
        self.python = self._provision.python if self._provision else "python3"
        self.worker = (
            changed(self._provision.worker, template=read_template(spec))
            if self._provision
            else backend.plan_worker(spec, manifest, self._for_pods(job_id), client)
        )

    def _for_pods(self, job_id: str) -> Worker:
        spec = self._spec
        sources = [Source.parse(text).origin for text in self._spec.data]
        for origin in sources:
            if not ("://" in origin or origin.startswith(("/", "~"))):
                raise PreemptError(
                    f"--data {origin}: there is no such file or folder. Check the path."
                )
            if "://" not in origin and not Path(origin).expanduser().exists():
                self.notes.append(
                    f"--data {origin} is not on this machine, so each pod has to have it."
                )
        buckets = filter(None, [spec.storage, *filter(is_bucket, sources)])
        modules = [module for url in buckets for module in storage.modules_for(url)]
        return Worker(
            packages=dataclasses.asdict(self.packages) if self.packages else None,
            storage=spec.storage and f"{spec.storage}/{job_id}",
            storage_packages=dataclasses.asdict(wanted.from_imports(modules, gpu=False))
            if modules
            else None,
        )

    def ready(self, place: Place, tell: Tell, began_with: Mapping[str, str | None]) -> Place:
        """Build the environment and send the inputs. Returns the place with their paths.

        `began_with` has the fingerprints that the job's data had when it first ran.
        """
        python, worker = self._carry_out(tell, began_with)
        return changed(place, python=python, worker=worker)

    def _carry_out(self, tell: Tell, began_with: Mapping[str, str | None]) -> tuple[str, Worker]:
        if self._provision:
            python, worker = self._provision.carry_out(tell, began_with)
            return python, changed(worker, template=self.worker.template)
        marks = {
            place_of(s, self._manifest): self._fingerprint(s.origin)
            for s in map(Source.parse, self._spec.data)
        }
        return self.python, changed(
            self.worker, fingerprints={n: began_with.get(n) or m for n, m in marks.items()}
        )

    def _fingerprint(self, origin: str) -> str | None:
        if is_bucket(origin):
            return str(self._client.storage().ask("describe", origin))
        path = Path(origin).expanduser()
        return fingerprint(path) if not is_url(origin) and path.exists() else None
