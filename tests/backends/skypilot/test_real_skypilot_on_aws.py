"""What the real SkyPilot asks EC2 for, and has ready to copy to the machine. EC2 is moto."""

import pytest
from rigs import parts, terminal
from rigs.jobs import configure, queue
from rigs.sky_on_aws import SkyPilotOnAws
from rigs.waiting import until

from jupyter_preempt import PreemptError
from jupyter_preempt.formats.bucket_mail import Terms
from jupyter_preempt.runner.skypilot import credentials

pytestmark = [pytest.mark.confined, pytest.mark.soak, pytest.mark.timeout(900)]


@pytest.fixture(scope="module")
def running(tmp_path_factory):
    with SkyPilotOnAws(tmp_path_factory.mktemp("aws")) as server:
        server.make_profile("narrow")
        yield server


@pytest.fixture
def aws(running, tmp_path, laptop, monkeypatch):
    for name, value in running.on_its_machine.items():
        monkeypatch.setenv(name, value)
    (tmp_path / "laptop/bin/sky").symlink_to(parts.tool("sky"))
    configure('default = "spot"', "[profiles.spot]", 'backend = "skypilot"', "cpus = 2")
    configure("spot = true", f'storage = "file://{tmp_path}/bucket"')
    yield running
    print(running.logs())


@pytest.mark.parametrize(
    ("allowed", "profile"), [([], ""), (["aws:narrow"], "narrow"), (["aws"], "skypilot-v1")]
)
def test_a_machine_has_a_role_only_if_the_profile_allows_one_and_never_the_key(
    aws, allowed, profile, tmp_path, monkeypatch
):
    configure(f"machine-credentials = {allowed}")
    job = queue("x = 1")
    try:
        (machine,) = until(aws.machines, 150, aws.logs)
        description = aws.cluster_file()
    finally:
        terminal.preempt("cancel", job.id)
        until(lambda: not aws.machines(), 300, aws.logs)
    assert machine.get("IamInstanceProfile", {}).get("Arn", "").rpartition("/")[2] == profile
    assert f"{aws.home}/.aws" not in description

    (tmp_path / "machine/.sky").mkdir(parents=True)
    (tmp_path / "machine/.sky/sky_ray.yml").write_text(description)
    monkeypatch.setenv("HOME", str(tmp_path / "machine"))
    credentials.check(Terms(max_unused=1, aws_profile=None if allowed == ["aws"] else profile))
    with pytest.raises(PreemptError, match="role"):
        credentials.check(Terms(max_unused=1, aws_profile="" if profile else "narrow"))
