"""Sends a job's bundle and data to where its pods will find them."""

from __future__ import annotations

from collections.abc import Callable

from ...formats.bundle import checkpoints_in
from ...runner.kubernetes.paths import ROOT, SECRETS
from ...runner.unattended.pod_config import READY, PodConfig
from ...sync import jobs as sync
from ...sync.transfer_client import TransferClient, Upload
from ...transport import RefusedError
from .. import unattended
from ..base import Target
from . import manifests


def pod_config_of(target: Target) -> PodConfig:
    """What a launch's pods are told through their ConfigMap."""
    job = target.job
    assert job.worker.cluster
    image = manifests.image_of(job.spec, job.worker.cluster.template)
    return unattended.pod_config(target, ROOT, SECRETS, image)


def ahead(target: Target, link: TransferClient | None, tell: Callable[[str], object]) -> None:
    """Send the job to its claim or its bucket, before there is a pod."""
    job, marker = target.job, unattended.sent_marker(target)
    if link and not marker.exists():
        tell(f"Sending the job to {link.transport.name}.")
        sync.send_job(link, target.folder, [])
        link.upload(link.lacking(unattended.input_files(job, ROOT)))
    elif url := job.worker.storage:
        tell(f"Sending the job to {url}.")
        unattended.send_to_bucket(target, ROOT)
    marker.touch()


def to_pod(target: Target, link: TransferClient) -> None:
    """Send the job to a running pod, where the profile has neither a claim nor a bucket."""
    if not sync.send_job(link, target.folder, []) and checkpoints_in(target.folder).names():
        raise RefusedError(sync.NONE_WHOLE)
    inputs = link.lacking(unattended.input_files(target.job, ROOT))
    link.upload(inputs, [Upload(f"jobs/{target.job.id}/{READY}", b"")])
