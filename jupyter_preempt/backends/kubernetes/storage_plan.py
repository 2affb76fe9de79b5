"""Decides at the submit where on the cluster a job and its inputs will be."""

from __future__ import annotations

import os
import posixpath
import uuid
from pathlib import Path

from ...environments.provision import place_of
from ...formats.bundle import BundleManifest
from ...formats.folder_plan import large_inputs
from ...formats.inputs import fingerprint
from ...model.records import Claim, OnCluster, Site, Worker, changed
from ...model.sources import Source, is_bucket, is_url
from ...model.spec import Spec
from ...runner.kubernetes.pod_config import ROOT
from ...sync.data import download_name
from . import manifests


def plan_worker(spec: Spec, manifest: BundleManifest, worker: Worker, cluster: OnCluster) -> Worker:
    plan, inputs, uploads, downloads = manifest.workdir, {}, {}, {}
    origins = {n: os.path.join(plan["origin"], n) for n in large_inputs(plan)}
    origins |= {place_of(s, manifest): s.origin for s in map(Source.parse, spec.data)}
    for name, origin in origins.items():
        path = Path(origin).expanduser()
        if is_bucket(origin):  # Its place depends on what the pod finds there.
            downloads[name] = origin
        elif is_url(origin):
            downloads[name], inputs[name] = origin, f"{ROOT}/{download_name(origin)}"
        elif path.exists():
            uploads[name] = str(path)
            inputs[name] = posixpath.join(ROOT, "data", fingerprint(path)[:16], path.name)
        else:
            inputs[name] = origin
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
        cluster=changed(
            cluster, uploads=uploads, downloads=downloads, delivery=uuid.uuid4().hex[:12]
        ),
    )
