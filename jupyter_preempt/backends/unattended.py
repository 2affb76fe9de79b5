"""For backends with unattended pods: plans a job's inputs, and sends the job to its bucket."""

from __future__ import annotations

import dataclasses
import os
import posixpath
import threading
import uuid
from pathlib import Path
from typing import Any

from ..environments.provision import place_of
from ..environments.wanted import PackageRequest
from ..formats.bundle import BundleManifest
from ..formats.folder_plan import large_inputs
from ..formats.inputs import files_under, fingerprint
from ..model.records import Delivery, JobRecord
from ..model.sources import Source, is_bucket, is_url
from ..model.spec import Spec
from ..runner.pod.bucket import ANY_MEMBER
from ..runner.unattended.pod_config import PodConfig
from ..sync import jobs as sync
from ..sync.data import download_name
from ..transport import RefusedError
from .base import Target

_SENDING: dict[str, threading.Lock] = {}


def plan_inputs(spec: Spec, manifest: BundleManifest, root: str) -> tuple[dict[str, str], Delivery]:
    """Where under `root` a pod will have each large input, and how that gets there."""
    plan, inputs, uploads, downloads = manifest.workdir, {}, {}, {}
    origins = {n: os.path.join(plan["origin"], n) for n in large_inputs(plan)}
    origins |= {place_of(s, manifest): s.origin for s in map(Source.parse, spec.data)}
    for name, origin in origins.items():
        path = Path(origin).expanduser()
        if is_bucket(origin):  # Its place depends on what the pod finds there.
            downloads[name] = origin
        elif is_url(origin):
            downloads[name], inputs[name] = origin, posixpath.join(root, download_name(origin))
        elif path.exists():
            uploads[name] = str(path)
            inputs[name] = posixpath.join(root, "data", fingerprint(path)[:16], path.name)
        else:
            inputs[name] = origin
    return inputs, Delivery(delivery=uuid.uuid4().hex[:12], uploads=uploads, downloads=downloads)


def _delivery_of(job: JobRecord) -> Delivery:
    delivery = job.worker.cluster or job.worker.delivery
    assert delivery
    return delivery


def _inputs_under(job: JobRecord, root: str) -> dict[str, str]:
    delivery = _delivery_of(job)
    ours = {*delivery.uploads, *delivery.downloads}
    return {n: posixpath.join(root, p) if n in ours else p for n, p in job.worker.inputs.items()}


def _parcel(job: JobRecord) -> str:
    """The archive with the job's bundle, as a path from the job's folder in its bucket."""
    name, shared = f"{_delivery_of(job).delivery}.tar", job.worker.sweep_storage
    return f"../{posixpath.basename(shared)}/{name}" if shared else name


def pod_config(target: Target, root: str, secrets: str, image: str) -> PodConfig:
    """What a launch's pods are told."""
    job, worker = target.job, target.job.worker

    def request(packages: dict[str, Any] | None) -> dict[str, str] | None:
        return PackageRequest(**packages).request() if packages else None

    settings = job.run_settings(sorted(target.secrets))
    return PodConfig(
        job=job.id,
        tag=target.launch.tag,
        number=len(job.launches),
        settings=dataclasses.asdict(dataclasses.replace(settings, inputs=_inputs_under(job, root))),
        image=image,
        linger=job.spec.linger,
        root=root,
        secrets=secrets,
        on_claim=bool(worker.site),
        storage=worker.storage,
        parcel=_parcel(job),
        packages=request(worker.packages),
        storage_packages=request(worker.storage_packages),
        downloads=_delivery_of(job).downloads,
    )


def input_files(job: JobRecord, root: str) -> dict[str, Path]:
    """The files of the inputs that come from this machine, by their names under the root."""
    found, places = {}, _inputs_under(job, root)
    for name, origin in _delivery_of(job).uploads.items():
        source, there = Path(origin), Path(places[name]).relative_to(root)
        if not source.exists():
            raise RefusedError(
                f"The job's input {source} has gone. Put it back, and resume the job."
            )
        found.update({str(there / path.relative_to(source)): path for path in files_under(source)})
    return found


def sent_marker(target: Target) -> Path:
    """The file that says that the job's bundle and inputs have been sent."""
    marker = target.folder / "launches" / f"{_delivery_of(target.job).delivery}.sent"
    marker.parent.mkdir(exist_ok=True)
    return marker


def send_to_bucket(target: Target, root: str) -> None:
    """Store all that a pod needs to start. A sweep's bundle and inputs go once for all members."""
    job, marker, files = target.job, sent_marker(target), {}
    assert job.worker.storage
    if not marker.exists():
        files = sync.bundle_files(target.folder)
        if job.worker.sweep_storage:
            files = {f"{ANY_MEMBER}{p.relative_to(target.folder)}": p for p in files.values()}
        files |= input_files(job, root)
    with _SENDING.setdefault(job.worker.sweep_storage or job.id, threading.Lock()):
        target.client.storage().ask(
            "seed",
            job.worker.storage,
            folder=str(target.folder),
            parcel=_parcel(job),
            files={name: str(path) for name, path in files.items()},
        )
    marker.touch()


def after_setup(spec: Spec) -> list[str]:
    """The words before a command that make it run after the profile's `setup` lines.

    Not a login shell: that would drop the image's own PATH.
    """
    lines = ['preempt_job=("$@"); set --; set -e', *spec.setup, 'exec "${preempt_job[@]}"\n']
    return ["bash", "-c", "\n".join(lines), "setup"] if spec.setup else []
