"""The real SkyPilot, beside what the conformance suite asks of it."""

import contextlib
import json
import os

import pytest
import yaml
from rigs import confine, parts, terminal
from rigs.jobs import configure, newest_stored_step, queue, shut_the_laptop
from rigs.ports import free_port
from rigs.skypilot import QUIET, end_the_server_on
from rigs.waiting import until

from jupyter_preempt import PreemptError
from jupyter_preempt.backends.base import Client
from jupyter_preempt.backends.skypilot import sdk_program, task
from jupyter_preempt.backends.skypilot.sdk import SkyPilot
from jupyter_preempt.formats.key_files import OWNERS, owner_of
from jupyter_preempt.store.jobs import Store

pytestmark = [pytest.mark.confined, pytest.mark.soak, pytest.mark.timeout(900)]
_CATALOG = """\
InstanceType,AcceleratorName,AcceleratorCount,vCPUs,MemoryGiB,GpuInfo,Region,SpotPrice,Price,AvailabilityZone
1x_L4_SECURE,L4,1.0,8.0,32.0,L4,CA,0.2,0.5,CA-MTL-1
1x_L4_SECURE,L4,1.0,8.0,32.0,L4,NL,0.4,0.6,EU-NL-1
2x_L4_SECURE,L4,2.0,16.0,64.0,L4,CA,0.4,1.0,CA-MTL-1
"""


@contextlib.contextmanager
def credential(server, name):
    (path := server.home / name).parent.mkdir(parents=True, exist_ok=True)
    path.write_text("the user's")
    try:
        yield
    finally:
        path.unlink()


def as_its_owner(server, monkeypatch):
    monkeypatch.delenv("SKYPILOT_API_SERVER_ENDPOINT")
    for name, value in server.on_its_machine.items():
        monkeypatch.setenv(name, value)


def test_with_the_laptop_off_the_controller_replaces_a_lost_machine(skypilot, s3, gated):
    gated.end_in_attempt(2)
    job = gated.queue(every=100)
    shut_the_laptop()
    url = Store().read(job.id).worker.storage
    until(lambda: newest_stored_step(s3, job, 1) >= 100, 300, skypilot.logs)
    assert len(skypilot.machines()) == 1
    # SkyPilot takes five minutes to miss a machine that goes before it has seen the job run.
    until(lambda: "RUNNING" in skypilot.run("jobs", "queue"), 120, skypilot.logs)
    skypilot.take_machines_away()
    until(lambda: s3.glob(f"{url}/2/checkpoints/final.json"), 400, skypilot.logs)
    until(lambda: not skypilot.machines(), 200, skypilot.logs)
    assert Store().read(job.id).active and not os.listdir("/var/tmp")
    assert gated.assert_exact(job)[-1]["first_step"] >= 100
    assert len(Store().read(job.id).launches) == 1


def test_the_status_with_which_a_machine_leaves_on_a_notice_is_recovered_from(skypilot):
    code = """
import os, psutil, time
for step in range(30):
    if step == 20 and os.environ["JUPYTER_PREEMPT_ATTEMPT"] == "1":
        next(p for p in psutil.Process().parents() if "runner.skypilot.boot" in " ".join(p.cmdline())).terminate()
    time.sleep(0.2)
"""
    job = terminal.succeeds(queue(code, every="1h"), 600)
    first, second = job.status()["attempts"]
    assert second["first_step"] == first["last_step"] > 20
    assert len(Store().read(job.id).launches) == 1


def test_two_nodes_go_on_after_a_notice_to_the_second(skypilot, tmp_path):
    configure(f'workdir = "{tmp_path / "shared"}"')
    code = """
import os, psutil, time
for step in range(30):
    if (step, os.environ["JUPYTER_PREEMPT_ATTEMPT"], os.environ["RANK"]) == (20, "1", "1"):
        next(p for p in psutil.Process().parents() if "runner.skypilot.boot" in " ".join(p.cmdline())).terminate()
    time.sleep(0.2)
"""
    job = terminal.succeeds(queue(code, every="1h", nodes=2, ranks=1), 600)
    first, second = job.status()["attempts"]
    assert second["first_step"] == first["last_step"] >= 20


def test_a_machine_gets_no_credentials_that_can_be_kept_from_it(skypilot, monkeypatch):
    as_its_owner(skypilot, monkeypatch)
    withheld, copied = ".config/vastai/vast_api_key", ".lambda_cloud/lambda_keys"
    code = f"import os\nhas = [os.path.exists(os.path.expanduser('~/' + n)) for n in {withheld, copied}]"
    with credential(skypilot, withheld), credential(skypilot, copied):
        with pytest.raises(PreemptError, match=r"copies \S+lambda_keys to every machine"):
            queue(code)
        configure('machine-credentials = ["lambda"]')
        job = terminal.succeeds(queue(code), 400)
    assert job.pull("has")["has"] == [False, True]
    assert "consolidation_mode" in " ".join(job.status()["notes"])


def test_a_job_does_not_start_beside_a_key_from_a_teams_server(skypilot):
    with credential(skypilot, ".runpod/config.toml"):
        job = queue("x = 1")
        assert job.wait(400) != "succeeded" and not job.status()["attempts"]
    assert "given this machine ~/.runpod/config.toml" in job.status()["message"]
    until(lambda: not skypilot.machines(), 200, skypilot.logs)


def test_each_clouds_key_files_go_by_its_name(skypilot):
    code = (
        "import json, sky\n"
        "clouds = sky.utils.registry.CLOUD_REGISTRY.items()\n"
        "print(json.dumps({name: list(c.get_credential_file_mounts()) for name, c in clouds}))"
    )
    with credential(skypilot, ".verda/config.json"), credential(skypilot, ".hyperbolic/api_key"):
        files = json.loads(skypilot.python(code).splitlines()[-1])
    del files["ssh"], files["slurm"]  # A pool has the kubeconfig, and Slurm has no key.
    assert files.keys() <= set(OWNERS) and files["verda"] and files["hyperbolic"]
    owners = {name: set(map(owner_of, paths)) for name, paths in files.items() if paths}
    assert len(owners) > 10 and owners == {name: {name} for name in owners}


@pytest.mark.parametrize(("theirs", "ours"), [("NONE", "NONE"), ("admin", "jobs")])
def test_a_pods_account_is_the_jobs_whatever_its_context_has(skypilot, tmp_path, theirs, ours):
    own = {"remote_identity": theirs}
    config = {"kubernetes": {**own, "context_configs": {"lab": own}}}
    (tmp_path / "config.yaml").write_text(json.dumps(config))
    code = f"""
import runpy, sky
from sky import skypilot_config
withholding = runpy.run_path({sdk_program.__file__!r})["_withholding"]
sky.clouds.Kubernetes.existing_allowed_contexts = lambda: ["lab"]  # There is no cluster here.
told = withholding({{"aws": None, "kubernetes": {ours!r}}}, ["aws", "kubernetes/lab"])
with skypilot_config.override_skypilot_config(told):
    sky.clouds.Kubernetes.check_request_keeps_server_none()
    for region in "lab", "us-east-1":
        print(skypilot_config.get_effective_region_config("kubernetes", ("remote_identity",), region))
"""
    said = skypilot.python(code, SKYPILOT_CONFIG=str(tmp_path / "config.yaml"))
    assert said.split()[-2:] == [ours, "NO_UPLOAD"]


def test_init_nodes_and_refusals(skypilot):
    assert "for slurm" in terminal.preempt("init", "--cloud", "--storage", "s3://jobs/first")
    assert "spot: works" in terminal.preempt("doctor", "spot")
    assert "a100" in terminal.preempt("nodes", "spot").lower()
    said = terminal.preempt("submit", "--cpus", "900", "--", "true", status=1)
    assert "SkyPilot has no machine for this job" in said
    assert not skypilot.machines()


def test_its_parser_takes_the_task_for_other_clouds(skypilot):
    configure('infra = ["aws/us-east-1", "gcp", "k8s", "azure"]', "spot = true", "max-price = 2")
    configure('machine-credentials = ["azure:/subscriptions/1/empty"]')
    options = ["--gpus", "l4:2", "--disk", "100G", "--image", "python:3.12", "--env", "A='$B"]
    said = terminal.preempt("submit", "--dry-run", *options, "--", "true")
    shown = yaml.safe_load(
        said.split("--- SkyPilot task ---\n")[1].split("\n\n--- ")[0].split("\nIt needs")[0]
    )
    read = json.loads(
        skypilot.python(
            "import json, os, sky\n"
            "task = sky.Task.from_yaml_config(json.loads(os.environ['TASK']))\n"
            "print(json.dumps([task.run, [[str(r.cloud), r.use_spot, r.disk_size, r.max_hourly_cost,"
            " r.extract_docker_image(), r.job_recovery['recover_on_exit_codes']] for r in task.resources]]))",
            TASK=json.dumps(shown),
        )
    )
    bounded = {**shown, "job": {"wait_for_scheduling_timeout": 60}, "num_nodes": 2}
    check = (
        "import json, os, sky; print(sky.Task.from_yaml_config(json.loads(os.environ['TASK'])).job)"
    )
    assert "'wait_for_scheduling_timeout': 60" in skypilot.python(check, TASK=json.dumps(bounded))
    assert read[0] == shown["run"] and list(shown["secrets"]) == [task.SECRETS]
    assert sorted(read[1]) == [
        [cloud, True, 150, 2, "python:3.12", [75]]
        for cloud in ("AWS", "Azure", "GCP", "Kubernetes")
    ]
    assert shown["config"] == {
        "kubernetes": {"remote_identity": "NONE"},
        "azure": {"remote_identity": "/subscriptions/1/empty"},
    }


def test_prices_come_from_its_catalog_by_zone(skypilot, tmp_path):
    catalogs = tmp_path / "laptop/.sky/catalogs/v8"
    (catalogs / "runpod").mkdir(parents=True)
    (catalogs / "runpod/vms.csv").write_text(_CATALOG)
    (catalogs / "common").mkdir()
    (catalogs / "common/accelerators.csv").write_text("AcceleratorName,Clouds\nL4,\"['RunPod']\"\n")
    sky = SkyPilot(Client(Store().root, dict(os.environ)))
    (offer,), _ = sky.offers({"accelerators": "l4:1", "use_spot": True}, ["runpod"])
    assert offer.machine == "1x_L4_SECURE"
    assert offer.prices == {"runpod/CA/CA-MTL-1": 0.2, "runpod/NL/EU-NL-1": 0.4}
    assert offer.on_demand == {"runpod/CA/CA-MTL-1": 0.5, "runpod/NL/EU-NL-1": 0.6}
    offers, lacking = sky.offers({"accelerators": "l4:8", "use_spot": True}, ["runpod"])
    assert not offers and list(lacking) == ["runpod"]


def test_the_first_command_starts_your_own_server_and_says_what_is_missing(
    laptop, tmp_path, monkeypatch
):
    if reason := confine.why_not_confined():
        parts.missing(f"SkyPilot is not started, because {reason}")
    home, port = tmp_path / "laptop", free_port()
    (home / "bin/sky").symlink_to(parts.tool("sky"))
    (home / ".sky").mkdir()
    (home / ".sky/config.yaml").write_text("allowed_clouds: [slurm]\n")
    own = {"SKYPILOT_API_SERVER_LOCAL_PORT": str(port), "SKYPILOT_POD_MEMORY_GB_LIMIT": "2"}
    for name, value in (QUIET | own).items():
        monkeypatch.setenv(name, value)
    try:
        assert "no cloud enabled" in terminal.preempt("init", "--cloud", status=1)
    finally:
        end_the_server_on(port)
