"""Decides at the submit where on the cluster a job and its inputs will be."""

from __future__ import annotations

from ...formats.bundle import BundleManifest
from ...model.records import Claim, OnCluster, Site, Worker, changed
from ...model.spec import Spec
from ...runner.kubernetes.paths import ROOT
from ..unattended import plan_inputs
from . import manifests


def plan_worker(spec: Spec, manifest: BundleManifest, worker: Worker, cluster: OnCluster) -> Worker:
    inputs, delivery = plan_inputs(spec, manifest, ROOT)
    site = None
    if spec.volume:
        visit = manifests.helper(spec, cluster.template)
        claim = Claim(
            context=cluster.context, namespace=cluster.namespace, name=spec.volume, visit=visit
        )
        site = Site(root=ROOT, python=manifests.python_of(spec), claim=claim)
    return changed(
        worker,
        site=site,
        inputs=inputs,
        # Its pods number themselves, and so must not meet the machines of another backend.
        storage=worker.storage and f"{worker.storage}-kubernetes",
        cluster=changed(cluster, **delivery.model_dump()),
    )
