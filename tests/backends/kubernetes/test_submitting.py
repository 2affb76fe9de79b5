"""What the cluster is given, and what the user is told before that."""

import uuid

import pytest
import yaml
from rigs import terminal
from rigs.jobs import command, configure
from rigs.kube.plane import DOCS
from rigs.waiting import until

from jupyter_preempt.api.submit.prepare import SubmitOptions, prepare_command
from jupyter_preempt.api.targets import placement
from jupyter_preempt.backends.kubernetes import fit
from jupyter_preempt.formats.errors import PreemptError
from jupyter_preempt.model.options import parse_options
from jupyter_preempt.store.jobs import Store

TEMPLATE = """
metadata: {labels: {team: ml}}
spec:
  securityContext: {runAsUser: 2000}
  tolerations: [{key: mine, operator: Exists}]
  affinity:
    nodeAffinity:
      requiredDuringSchedulingIgnoredDuringExecution:
        nodeSelectorTerms: [{matchExpressions: [{key: zone, operator: In, values: [a]}]}]
  volumes: [{name: sets, persistentVolumeClaim: {claimName: sets}}]
  containers:
    - env: [{name: HOME, value: /tmp}]
      volumeMounts: [{name: sets, mountPath: /sets}]
"""


def prepare(on=None, **options):
    return prepare_command(SubmitOptions(parse_options(options), profile=on), ["true"])


def refusal(*profile, **options):
    name = f"p{uuid.uuid4().hex}"
    configure(f"[profiles.{name}]", 'backend = "kubernetes"', *profile)
    with pytest.raises(PreemptError) as caught:
        prepare(name, **options)
    return str(caught.value)


def test_the_shipped_role_is_what_the_submit_checks_for():
    role = next(
        m for m in yaml.safe_load_all((DOCS / "rbac.yaml").read_text()) if m["kind"] == "Role"
    )
    granted = {
        f"{r['apiGroups'][0]}/{name}": tuple(r["verbs"])
        for r in role["rules"]
        for name in r["resources"]
    }
    assert granted == {
        **fit.NEEDED,
        "kueue.x-k8s.io/workloads": ("list",),
        "/secrets": ("create", "update"),
    }


def test_with_no_kubeconfig(monkeypatch, tmp_path):
    monkeypatch.setenv("KUBECONFIG", str(tmp_path / "config"))
    monkeypatch.delenv("KUBERNETES_SERVICE_HOST", raising=False)
    with pytest.raises(PreemptError, match="There is no kubeconfig at"):
        prepare("k8s")
    (tmp_path / "config").write_text("users: [token: hunter2")
    with pytest.raises(PreemptError, match="it is not valid YAML") as caught:
        prepare("k8s")
    assert "hunter2" not in str(caught.value)


@pytest.mark.confined
def test_dry_run_prints_manifests_that_the_server_accepts_and_makes_nothing(
    kube, folder, monkeypatch
):
    monkeypatch.setenv("TOKEN", "hunter2-hunter2")
    (folder / "pod.yaml").write_text(TEMPLATE)
    configure('template = "pod.yaml"', 'shm = "2G"', 'pull-secrets = ["registry"]', "spot = true")
    configure(
        'cloud = "eks"',
        'priority-class = "low"',
        'node-selector = { kubernetes.io.arch = "amd64" }',
    )
    words = ("--gpus", "2", "--mem", "4G", "--nodes", "3", "--secret", "TOKEN", "--image", "mine:1")
    said = terminal.preempt("submit", "--dry-run", *words, "--", "true")
    assert "hunter2" not in said and "EKS gives a pod on a spot node at most 2m" in said
    text = said.partition("--- manifests ---\n")[2].partition("(left out here)\n\n")[0]
    job, given, secret = yaml.safe_load_all(text)
    assert (given["kind"], secret["kind"]) == ("ConfigMap", "Secret")
    assert not kube.all("jobs") and not Store().ids()
    made = kube.call("POST", "jobs", body=job, dryRun="All", fieldValidation="Strict")["spec"]
    pod = made["template"]["spec"]
    (container,) = pod["containers"]
    assert (made["completionMode"], made["parallelism"], container["image"]) == (
        "Indexed",
        3,
        "mine:1",
    )
    assert container["resources"]["limits"] == {"memory": str(4 << 30), "nvidia.com/gpu": "2"}
    assert [e["value"] for e in container["env"] if e["name"] == "HOME"] == ["/tmp"]
    assert (pod["securityContext"]["runAsUser"], pod["securityContext"]["runAsNonRoot"]) == (
        2000,
        True,
    )
    assert {"mine", "nvidia.com/gpu"} <= {toleration["key"] for toleration in pod["tolerations"]}
    assert {"medium": "Memory", "sizeLimit": str(2 << 30)} in [
        v.get("emptyDir") for v in pod["volumes"]
    ]
    assert (pod["imagePullSecrets"], pod["priorityClassName"]) == ([{"name": "registry"}], "low")
    assert pod["nodeSelector"] == {"kubernetes.io.arch": "amd64"}
    terms = pod["affinity"]["nodeAffinity"]["requiredDuringSchedulingIgnoredDuringExecution"]
    assert [
        [e["key"] for e in term["matchExpressions"]] for term in terms["nodeSelectorTerms"]
    ] == [
        ["zone", "eks.amazonaws.com/capacityType"],
        ["zone", "karpenter.sh/capacity-type"],
    ]


@pytest.mark.confined
@pytest.mark.soak
@pytest.mark.parametrize(
    ("cloud", "label", "value"),
    [
        ("gke", "cloud.google.com/gke-spot", "true"),
        ("aks", "kubernetes.azure.com/scalesetpriority", "spot"),
        ("eks", "karpenter.sh/capacity-type", "spot"),
    ],
)
def test_a_spot_preset_lands_on_the_spot_node(kube, cloud, label, value):
    node = kube.add_node(
        {label: value}, taints=[{"key": label, "value": value, "effect": "NoSchedule"}]
    )
    configure("spot = true", f'cloud = "{cloud}"')
    job = command("sleep", "100")
    assert until(lambda: kube.pods(job))[0]["spec"]["nodeName"] == node


@pytest.mark.confined
def test_what_could_never_run_is_refused_with_its_fix(kube, folder):
    def with_template(text):
        (folder / "pod.yaml").write_text(text)
        return refusal('template = "pod.yaml"')

    kube.add_claim("single", "ReadWriteOnce")
    assert "no volume claim `nope`" in refusal('volume = "nope"')
    assert "`single` is ReadWriteOnce" in refusal('volume = "single"', nodes=2)
    assert "ReadWriteMany claim" in refusal(nodes=2)
    assert "both `volume` and `storage`" in refusal('volume = "jobs"', 'storage = "s3://a"')
    assert "`spot = true` and `cloud`" in refusal("spot = true")
    assert "In the namespace default you may not create jobs" in refusal('namespace = "default"')
    assert "the context `nope`" in refusal('context = "nope"')
    assert "--partition means nothing" in refusal(partition="gpu")
    assert 'unknown field "spec.template.spec.nodeSelecter"' in with_template(
        "spec: {nodeSelecter: {}}"
    )
    assert "pod.yaml, line 2" in with_template("spec:\n\tvolumes: []")
    assert "must be a pod's manifest" in with_template("#!/bin/bash\nsrun true")
    assert "initContainers" in with_template("spec: {containers: [{name: a}, {name: b}]}")
    assert "sets `command`" in with_template("spec: {containers: [{command: [sh]}]}")
    assert "would not accept" in with_template(
        "spec: {volumes: 3, securityContext: [], affinity: 7}"
    )


@pytest.mark.confined
def test_a_hub_s_user_is_told_when_the_namespace_is_shared(kube, monkeypatch):
    def notes():
        return " ".join(
            placement.check(
                Store(), *placement.resolve(None, {}), placement.inherited_environment()
            )
        )

    assert not notes()
    monkeypatch.setenv("JUPYTERHUB_USER", kube.namespace)
    assert not notes()
    monkeypatch.setenv("JUPYTERHUB_USER", "ada")
    assert "may be shared" in notes()
    kube.add_pod("jupyter-bob", metadata={"annotations": {"hub.jupyter.org/username": "bob"}})
    assert "is shared with other users" in notes() and "read their secrets" in notes()
    assert "is shared with other users" in terminal.preempt("doctor", "k8s")


@pytest.mark.confined
def test_a_pod_with_only_a_service_account_submits_to_k8s(kube):
    script = (
        "export HOME=/tmp; cd; echo '[profiles.k8s]\nvolume = \"jobs\"' > jupyter_preempt.toml\n"
        "preempt submit --on k8s --wait -- python3 -c 'print(6 * 7)'"
    )
    kube.add_pod(
        "jupyter-ada",
        image="with-jupyter-preempt",
        serviceAccountName="jupyter-preempt",
        command=["bash", "-c", script],
    )
    log = kube.kubelets[kube.node].folder / "jupyter-ada/log"
    until(
        lambda: (
            kube.call("GET", "pods", "jupyter-ada")["status"]["phase"] in ("Succeeded", "Failed")
        ),
        200,
        kube.story,
    )
    assert kube.call("GET", "pods", "jupyter-ada")["status"]["phase"] == "Succeeded", (
        log.read_text()
    )
    assert "\n42\n" in log.read_text()
