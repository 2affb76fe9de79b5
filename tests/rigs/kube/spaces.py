"""The namespace that a test's jobs run in."""

import contextlib
import os
import uuid
from pathlib import Path

from rigs.jobs import record_of
from rigs.kube.kubelet import Kubelet
from rigs.kube.plane import DOCS, RUNNING
from rigs.waiting import until

from jupyter_preempt.api.lifecycle import removal
from jupyter_preempt.api.sweep import store_of
from jupyter_preempt.formats.attempt_report import read_attempts
from jupyter_preempt.formats.run_layout import RunLayout
from jupyter_preempt.store.jobs import Store
from jupyter_preempt.supervisor.targets import link_of
from jupyter_preempt.sync.transfer_client import Upload

GIVEN = "PREEMPT_TEST_PROFILE"  # A file with the keys of a profile, for somebody's own cluster.
GUEST = "other"  # The name of the real kubelet's node, which resolves to loopback here.
ACCOUNT = "jupyter-preempt"


class Given:
    def __init__(self):
        self.kubeconfig = os.environ["KUBECONFIG"]
        self.profile = Path(os.environ[GIVEN]).read_text().splitlines()

    def open_gate(self, job):
        link_of(store_of(job), record_of(job)).upload([Upload(f"jobs/{job.id}/gate", b"")])

    def close(self):
        store = Store()
        for job_id in store.ids():
            removal.remove(store, job_id, force=True)


class Own:
    """It enforces the restricted pod security level, and its pods go only to its own nodes."""

    def __init__(self, plane, tmp_path):
        self.plane, self._tmp = plane, tmp_path
        self.is_real = RUNNING in os.environ
        self.namespace = f"t{uuid.uuid4().hex[:10]}"
        self._own_nodes = {"test": "guest" if self.is_real else self.namespace}
        self.kubelets = {}
        self._stack = contextlib.ExitStack()
        metadata = {
            "name": self.namespace,
            "labels": {"pod-security.kubernetes.io/enforce": "restricted"},
            "annotations": {
                "scheduler.alpha.kubernetes.io/node-selector": f"test={self._own_nodes['test']}"
            },
        }
        plane.call("POST", "namespaces", body={"metadata": metadata})
        plane.apply(DOCS / "rbac.yaml", self.namespace)
        self.kubeconfig = plane.write_kubeconfig(
            tmp_path / "kubeconfig", {"token": self.token()}, self.namespace
        )
        self.node = GUEST if self.is_real else self.add_node()
        self.volume = self.add_claim("jobs")
        self.profile = ['volume = "jobs"']
        until(lambda: self.call("GET", "serviceaccounts", "default", allow=[404]))
        until(
            lambda: self.call("GET", "persistentvolumeclaims", "jobs")["status"]["phase"] == "Bound"
        )

    def call(self, method, kind, name="", body=None, **options):
        return self.plane.call(method, kind, self.namespace, name, body, **options)

    def create(self, kind, name, **fields):
        return self.call("POST", kind, body={"metadata": {"name": name}, **fields})

    def all(self, kind, **query):
        return self.call("GET", kind, **query)["items"]

    def token(self):
        return self.call("POST", "serviceaccounts", f"{ACCOUNT}/token", {"spec": {}})["status"][
            "token"
        ]

    def allow_nodes(self):
        role = {"kind": "ClusterRole", "name": "jupyter-preempt-nodes"}
        subject = {"kind": "ServiceAccount", "name": ACCOUNT, "namespace": self.namespace}
        binding = {"metadata": {"name": self.namespace}, "roleRef": role, "subjects": [subject]}
        self.plane.call("POST", "clusterrolebindings", body=binding)

    def add_node(self, labels=None, **options):
        name = f"{self.namespace}-{len(self.kubelets) + 1}"
        labels = {**self._own_nodes, **(labels or {})}
        kubelet = Kubelet(self.plane, self.namespace, name, self._tmp / name, labels, **options)
        self.kubelets[name] = self._stack.enter_context(contextlib.closing(kubelet))
        return name

    def change_node(self, name, part="", **fields):
        self.plane.call("PATCH", "nodes", name=f"{name}/{part}", body=fields)

    def add_claim(self, name, mode="ReadWriteMany", bound=True):
        """Returns its folder."""
        volume, folder = f"{self.namespace}-{name}", self._tmp / f"volume-{name}"
        if self.is_real:  # The guest has made these.
            folder = Path(f"/volumes/{len(self.plane.call('GET', 'persistentvolumes')['items'])}")
        else:
            folder.mkdir()
        common = {"accessModes": [mode], "storageClassName": ""}
        here = {"key": "test", "operator": "In", "values": list(self._own_nodes.values())}
        spec = {
            "capacity": {"storage": "1Gi"},
            "local": {"path": str(folder)},
            "claimRef": {"namespace": self.namespace, "name": name},
            "nodeAffinity": {"required": {"nodeSelectorTerms": [{"matchExpressions": [here]}]}},
        }
        if bound:
            body = {"metadata": {"name": volume}, "spec": {**common, **spec}}
            self.plane.call("POST", "persistentvolumes", body=body)
        needs = {"resources": {"requests": {"storage": "1Gi"}}}
        self.create("persistentvolumeclaims", name, spec={**common, **needs})
        return folder

    def add_pod(self, name, resources=None, metadata=None, **spec):
        """Somebody else's. It sleeps, unless it is given a command."""
        security = {"allowPrivilegeEscalation": False, "capabilities": {"drop": ["ALL"]}}
        security |= {
            "runAsNonRoot": True,
            "runAsUser": 1000,
            "seccompProfile": {"type": "RuntimeDefault"},
        }
        container = {
            "name": "job",
            "image": spec.pop("image", Kubelet.PYTHON),
            "securityContext": security,
        }
        container["command"] = spec.pop("command", ["sleep", "1000"])
        container["resources"] = {"limits": resources or {}}
        spec = {
            "containers": [container],
            "terminationGracePeriodSeconds": 0,
            "restartPolicy": "Never",
            **spec,
        }
        self.call(
            "POST", "pods", body={"metadata": {"name": name, **(metadata or {})}, "spec": spec}
        )

    def pods(self, job, phase="Running"):
        """Of the job's launches, first node first, without those that are leaving."""
        found = self.all("pods", labelSelector=f"jupyter-preempt/job={job.id}")
        found = [
            p
            for p in found
            if p["status"]["phase"] == phase and "deletionTimestamp" not in p["metadata"]
        ]
        return sorted(found, key=lambda pod: pod["metadata"]["name"])

    def evict(self, pod):
        """Through the eviction API."""
        name = pod["metadata"]["name"]
        body = {"apiVersion": "policy/v1", "kind": "Eviction", "metadata": {"name": name}}
        self.call("POST", "pods", f"{name}/eviction", body)

    def job_folder(self, job):
        return self.volume / "jupyter-preempt/jobs" / job.id

    def run_in(self, pod, *words):
        return self.plane.kubectl(
            "-n", self.namespace, "exec", pod["metadata"]["name"], "--", *words
        )

    def steps_in(self, job, attempt, steps=30):
        """Wait, with no supervisor, until that attempt has taken so many. Returns its pod."""
        path = f"/volume/jupyter-preempt/jobs/{job.id}/attempts/{attempt}"
        script = (
            f"import json; events = list(map(json.loads, open('{path}/events.jsonl')))\n"
            "steps = [e['step'] for e in events if e['event'] in ('running', 'progress')]\n"
            "print(steps[-1] - steps[0])"
        )

        def there():
            for pod in self.pods(job)[:1]:
                if self.job_folder(job).exists():
                    found = read_attempts(RunLayout(self.job_folder(job)))[attempt - 1 : attempt]
                    return (
                        found and (found[0].step or 0) - (found[0].resumed_at or 0) >= steps and pod
                    )
                with contextlib.suppress(AssertionError):
                    return int(self.run_in(pod, "python3", "-S", "-c", script)) >= steps and pod

        return until(there, 200, self.story)

    def story(self):
        events = sorted(
            self.all("events"), key=lambda event: event["metadata"]["creationTimestamp"]
        )
        lines = [f"{e['involvedObject']['name']} {e['reason']}: {e.get('message')}" for e in events]
        return "\n".join([*lines, *(str(pod["status"]) for pod in self.all("pods"))])

    def open_gate(self, job):
        if self.is_real:
            return Given.open_gate(self, job)
        until(self.job_folder(job).exists)
        (self.job_folder(job) / "gate").touch()

    def close(self):
        self.call("DELETE", "jobs", body={"propagationPolicy": "Background"})
        self.call("DELETE", "pods", body={"gracePeriodSeconds": 0})
        self._stack.close()
