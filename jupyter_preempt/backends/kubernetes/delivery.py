"""Sends a job's bundle and data to where its pods will find them."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable
from pathlib import Path
from typing import Any

from ...environments.wanted import PackageRequest
from ...formats.bundle import checkpoints_in
from ...formats.inputs import files_under
from ...model.records import JobRecord
from ...runner.kubernetes.pod_config import READY, ROOT, PodConfig
from ...sync import jobs as sync
from ...sync.storage import Storage
from ...sync.transfer_client import TransferClient, Upload
from ...transport import RefusedError
from ..base import Target
from . import manifests


def pod_config_of(target: Target) -> PodConfig:
    """What a launch's pods are told through their ConfigMap."""
    job, worker = target.job, target.job.worker
    assert worker.cluster

    def request(packages: dict[str, Any] | None) -> dict[str, str] | None:
        return PackageRequest(**packages).request() if packages else None

    settings = job.run_settings(sorted(target.secrets))
    return PodConfig(
        job=job.id,
        tag=target.launch.tag,
        number=len(job.launches),
        settings=dataclasses.asdict(settings),
        image=manifests.image_of(job.spec, worker.cluster.template),
        linger=job.spec.linger,
        on_claim=bool(worker.site),
        storage=worker.storage,
        parcel=f"{worker.cluster.delivery}.tar",
        packages=request(worker.packages),
        storage_packages=request(worker.storage_packages),
        downloads=worker.cluster.downloads,
    )


def _inputs(job: JobRecord) -> dict[str, Path]:
    """By their names under the root."""
    assert job.worker.cluster
    found = {}
    for name, origin in job.worker.cluster.uploads.items():
        source, there = Path(origin), Path(job.worker.inputs[name]).relative_to(ROOT)
        if not source.exists():
            raise RefusedError(
                f"The job's input {source} has gone. Put it back, and resume the job."
            )
        found.update({str(there / path.relative_to(source)): path for path in files_under(source)})
    return found


def _marker(target: Target) -> Path:
    assert target.job.worker.cluster
    return target.folder / "launches" / f"{target.job.worker.cluster.delivery}.sent"


def ahead(target: Target, link: TransferClient | None, tell: Callable[[str], object]) -> None:
    """Send the job to its claim or its bucket, before there is a pod."""
    job, folder, marker = target.job, target.folder, _marker(target)
    marker.parent.mkdir(exist_ok=True)
    if link and not marker.exists():
        tell(f"Sending the job to {link.transport.name}.")
        sync.send_job(link, folder, [])
        link.upload(link.lacking(_inputs(job)))
    elif url := job.worker.storage:
        tell(f"Sending the job to {url}.")
        files = {} if marker.exists() else {**sync.bundle_files(folder), **_inputs(job)}
        Storage(target.client.connect(None)).ask(
            "seed",
            url,
            folder=str(folder),
            parcel=pod_config_of(target).parcel,
            files={name: str(path) for name, path in files.items()},
        )
    marker.touch()


def to_pod(target: Target, link: TransferClient) -> None:
    """Send the job to a running pod, where the profile has neither a claim nor a bucket."""
    if not sync.send_job(link, target.folder, []) and checkpoints_in(target.folder).names():
        raise RefusedError(sync.NONE_WHOLE)
    link.upload(link.lacking(_inputs(target.job)), [Upload(f"jobs/{target.job.id}/{READY}", b"")])
