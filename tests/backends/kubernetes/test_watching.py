"""The supervisor's view of the cluster, through all that a connection meets."""

import contextlib
import json
import os
import socket
import ssl
from concurrent.futures import ThreadPoolExecutor

import pytest
from rigs import terminal
from rigs.jobs import command, record_of
from rigs.ports import free_port
from rigs.waiting import until

from jupyter_preempt.backends.kubernetes.watch import Watch
from jupyter_preempt.transport import NoAnswerError
from jupyter_preempt.transport.kubernetes.api import Api

pytestmark = pytest.mark.confined


def api_of(kube):
    return Api("test", kube.namespace, os.environ)


def names_in(watch):
    with contextlib.suppress(NoAnswerError):
        return set(watch.of("all"))
    return set()


def pods_watch(kube):
    return Watch(api_of(kube), "pods", lambda raw: ("all", raw["metadata"]["name"]))


def test_many_waiting_jobs_share_one_watch_of_each_kind(kube):
    jobs = [command("echo", str(n), cpus=64) for n in range(4)]
    until(lambda: all("free cpu" in job.status()["message"] for job in jobs))
    until(lambda: not kube.all("pods", fieldSelector="status.phase=Running"))
    before = len(kube.plane.requests_of(kube.namespace))
    for job in jobs:
        assert "free cpu" in terminal.preempt("why", job.id)
    requests = kube.plane.requests_of(kube.namespace)
    assert {r["verb"] for r in requests[before:]} <= {"watch"}
    watches = [(r["objectRef"]["resource"], r["stage"]) for r in requests if r["verb"] == "watch"]
    for kind in ("jobs", "pods", "events"):
        assert (
            watches.count((kind, "ResponseStarted")) - watches.count((kind, "ResponseComplete"))
            <= 1
        )
        assert (kind, "ResponseStarted") in watches


def assert_a_watch_outlives_its_resource_version(kube):
    """A server remembers nothing from before its own start."""
    watch, lists = pods_watch(kube), []
    real = watch._list
    watch._list = lambda: lists.append(real()) or (lists[-1] if lists[1:] else "1")
    until(lambda: names_in(watch) is not None and len(lists) == 2)
    kube.add_pod("late", nodeName="nowhere")
    until(lambda: "late" in names_in(watch))


def test_a_rate_limit(kube):
    name, api = kube.namespace, api_of(kube)
    none = {
        "nominalConcurrencyShares": 0,
        "borrowingLimitPercent": 0,
        "limitResponse": {"type": "Reject"},
    }
    level = {"metadata": {"name": name}, "spec": {"type": "Limited", "limited": none}}
    kube.plane.call("POST", "prioritylevelconfigurations", body=level)
    rule = {
        "subjects": [{"kind": "Group", "group": {"name": f"system:serviceaccounts:{name}"}}],
        "resourceRules": [dict.fromkeys(("verbs", "apiGroups", "resources", "namespaces"), ("*",))],
    }
    schema = {
        "priorityLevelConfiguration": {"name": name},
        "matchingPrecedence": 500,
        "rules": [rule],
    }
    kube.plane.call("POST", "flowschemas", body={"metadata": {"name": name}, "spec": schema})
    until(lambda: kube.plane.call("GET", "flowschemas", name=name)["status"].get("conditions"))
    kube.add_pod("there", nodeName="nowhere")
    watch = pods_watch(kube)

    def refusals():
        answers = (r.get("responseStatus", {}) for r in kube.plane.requests_of(name))
        return sum(answer.get("code") == 429 for answer in answers)

    # Such a level serves one request at a time, and this one never sends its body.
    tls = ssl.create_default_context(cafile=kube.plane.folder / "cert")
    line = socket.create_connection(("127.0.0.1", kube.plane.port))
    with tls.wrap_socket(line, server_hostname="127.0.0.1") as slow, ThreadPoolExecutor() as pool:
        headers = f"Host: a\r\nAuthorization: Bearer {kube.token()}\r\nContent-Length: 9"
        slow.sendall(f"POST {api.path('configmaps')} HTTP/1.1\r\n{headers}\r\n\r\n".encode())
        until(lambda: kube.plane.requests_of(name))
        seen = pool.submit(until, lambda: names_in(watch))
        until(lambda: refusals() >= 2)
        assert not seen.done()
        slow.close()
        assert seen.result() == {"there"}


def test_an_exec_plugin_is_run_again_when_its_token_is_no_longer_taken(kube, tmp_path, monkeypatch):
    def issue(token):
        credential = {"apiVersion": version, "kind": "ExecCredential", "status": {"token": token}}
        (tmp_path / "credential").write_text(json.dumps(credential))

    version = "client.authentication.k8s.io/v1"
    plugin = {"apiVersion": version, "command": "sh", "args": ["-c", 'cat "$VAULT/credential"']}
    kube.plane.write_kubeconfig(kube.kubeconfig, {"exec": plugin}, kube.namespace)
    api = Api("test", kube.namespace, {**os.environ, "VAULT": str(tmp_path)})
    with pytest.raises(NoAnswerError, match="Log in again"):
        api.find("pods")
    issue(kube.token())
    assert api.find("pods") == []
    kube.call("DELETE", "serviceaccounts", "jupyter-preempt")
    kube.create("serviceaccounts", "jupyter-preempt")
    issue(kube.token())

    def has_met_a_refusal():
        assert api.find("pods") == []
        return api._client is not first

    first = api._client
    until(has_met_a_refusal)  # The server remembers a token for 10 s.


def test_a_restart_of_the_api_server_neither_loses_nor_doubles_a_job(kube, gated):
    port = free_port()
    server = kube.plane.start_server(port)
    try:
        kube.plane.write_kubeconfig(
            kube.kubeconfig, {"token": kube.token()}, kube.namespace, f"127.0.0.1:{port}"
        )
        job = gated.queue(every=20)
        terminal.is_safe(job, 20)
        server.kill()
        until(lambda: job.status()["stale_since"])
        assert "Cannot reach the Kubernetes cluster" in job.status()["message"]
        kube.evict(kube.pods(job)[0])
        until(lambda: not kube.all("pods", labelSelector=f"jupyter-preempt/job={job.id}"))
        server = kube.plane.start_server(port)
        terminal.reaches(job, attempt=2)
        first, second = gated.assert_exact(job)
        assert second["first_step"] == first["last_step"]
        assert len(record_of(job).launches) == 1, "a new Job raced with the Job controller"
        assert_a_watch_outlives_its_resource_version(kube)
    finally:
        server.kill()
