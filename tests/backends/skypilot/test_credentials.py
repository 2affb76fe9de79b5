"""A job's machines get no cloud credentials but those that its profile names."""

import pytest
from rigs import terminal
from rigs.sky_stand_in import StandIn, cluster_file

from jupyter_preempt import PreemptError
from jupyter_preempt.backends.skypilot import credentials
from jupyter_preempt.backends.skypilot.sdk import Enabled
from jupyter_preempt.formats.bucket_mail import Terms
from jupyter_preempt.model.options import parse_options
from jupyter_preempt.model.profiles import load_profiles
from jupyter_preempt.model.spec import Spec
from jupyter_preempt.runner.skypilot import credentials as on_the_machine


def allowing(*names, **keys):
    return Spec(**parse_options({"machine-credentials": list(names), **keys}, "the test"))


@pytest.mark.parametrize(
    ("clouds", "found", "allowed", "needed"),
    [
        ("aws", {}, "", ""),
        ("kubernetes nebius oci slurm ssh", {}, "", ""),
        ("aws nebius", {}, "", "aws"),
        ("aws nebius", {}, "aws:narrow", "aws"),
        ("aws gcp azure vast", {}, "gcp", "aws azure gcp vast"),
        ("azure nebius", {}, "azure:empty", ""),
        ("aws", {"never_withheld": ["runpod"]}, "", "runpod"),
        ("aws", {"key_files": ["~/.cache/huggingface/token"]}, "runpod", "huggingface runpod"),
        ("aws", {"key_files": ["~/.lambda_cloud/lambda_keys"]}, "Lambda", ""),
        ("aws", {"key_files": ["/home/.do/.verda/c", "/keys/log.json"]}, "", "other verda"),
        ("aws", {"set_by_workspace": ["aws", "kubernetes"]}, "aws:narrow", "aws kubernetes"),
        ("kubernetes", {"set_by_workspace": ["kubernetes"]}, "", ""),
    ],
)
def test_what_skypilot_would_hand_out_has_to_be_allowed_by_name(clouds, found, allowed, needed):
    clouds, spec = clouds.split(), allowing(*allowed.split(), trust=True)
    enabled = Enabled(clouds, **found)
    if needed:
        with pytest.raises(credentials.NotAllowedError) as refusal:
            credentials.check(spec, enabled, clouds)
        assert set(refusal.value.names) == set(needed.split())
        spec = allowing(*refusal.value.names)
    assert bool(credentials.check(spec, enabled, clouds)) == bool(spec.machine_credentials)


def test_a_refusal_names_all_that_its_advice_would_allow():
    enabled = Enabled(["gcp"], key_files=["~/.ibm/a", "~/.ibm/b"], set_by_workspace=["gcp"])
    with pytest.raises(
        PreemptError, match=r"(?s)ibm/a and .*ibm/b .*SSH key.*own key for gcp.*account"
    ):
        credentials.check(allowing(), enabled, ["gcp"])


@pytest.mark.parametrize(
    ("enabled", "allowed", "used"),
    [
        ("aws gcp azure vast", "", "aws"),
        ("aws gcp kubernetes", "", "kubernetes"),
        ("aws gcp kubernetes", "aws", "aws kubernetes"),
        ("aws gcp", "aws gcp", "aws gcp"),
        ("aws kubernetes", "aws:narrow", "aws"),
    ],
)
def test_with_no_infra_a_cloud_whose_machines_would_get_credentials_is_left_out(
    enabled, allowed, used
):
    clouds, spec = enabled.split(), allowing(*allowed.split())
    kept, notes = credentials.usable(spec, clouds)
    assert kept == used.split() and len(notes) == len(clouds) - len(kept)
    credentials.check(spec, Enabled(clouds), kept)
    assert credentials.usable(allowing(infra=clouds), clouds) == (clouds, [])


@pytest.mark.parametrize(
    ("clouds", "allowed", "aws_profile", "identities"),
    [
        ("aws", "", "", {}),
        ("aws", "AWS:arn:aws:iam::1:instance-profile/team/narrow", "narrow", {}),
        ("aws", "arn:aws:iam::1:instance-profile/narrow", "narrow", {}),
        ("aws", "aws", None, {}),
        ("aws ssh", "aws", None, {"kubernetes": "NONE"}),
        ("kubernetes azure", "k8s:jobs azure:a", None, {"kubernetes": "jobs", "azure": "a"}),
        ("kubernetes", "kubernetes", None, {}),
    ],
)
def test_the_roles_that_skypilot_is_told_to_give(clouds, allowed, aws_profile, identities):
    spec, clouds = allowing(allowed) if allowed else allowing(), clouds.split()
    assert credentials.roles_for(spec, clouds).aws == aws_profile
    config = credentials.task_config(spec, clouds)
    assert {cloud: told["remote_identity"] for cloud, told in config.items()} == identities


@pytest.mark.parametrize(
    "keys", [{"storage_role": "machine"}, {"image": "1.dkr.ecr.us-east-1.amazonaws.com/train"}]
)
def test_nothing_is_left_to_a_role_that_the_machine_lacks(keys):
    with pytest.raises(PreemptError, match="takes a machine with a role"):
        credentials.check(allowing(**keys), Enabled(["aws"]), ["aws"])
    assert "acts as a." in credentials.check(allowing("aws:a", **keys), Enabled([]), ["aws"])[0]


@pytest.mark.parametrize(
    "value",
    [
        True,
        "all",
        "gpc",
        "gcp:mine",
        "aws:",
        "aws:a\nb: c",
        "aws:{{x}}",
        "aws,aws:a",
        "azure:NO_UPLOAD",
    ],
)
def test_a_value_that_names_no_cloud_or_no_role_is_refused(value):
    with pytest.raises(PreemptError, match="machine-credentials"):
        parse_options({"machine-credentials": value}, "the test")


@pytest.mark.parametrize(
    ("files", "profile", "terms", "said"),
    [
        ([], "", {"aws_profile": ""}, None),
        (["~/.runpod/config.toml"], "12", {"allowed_keys": ["runpod"], "aws_profile": "12"}, None),
        (["~/.config/gcloud/credentials.db"], None, {"allowed_keys": ["runpod"]}, "add gcp to"),
        ([f"/keys/{'long ' * 40}.json"], None, {}, "add other to"),
        ([], None, {"aws_profile": ""}, "its default role"),
        ([], "broad", {"aws_profile": "narrow"}, "the role broad"),
        (None, None, {}, "does not say which credentials"),
    ],
)
def test_a_machine_checks_what_it_was_given(files, profile, terms, said, tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    (tmp_path / ".sky").mkdir()
    if files is not None:
        (tmp_path / ".sky/sky_ray.yml").write_text(cluster_file(files, profile))
    if said:
        with pytest.raises(PreemptError, match=said):
            on_the_machine.check(Terms(max_unused=1, **terms))
    else:
        on_the_machine.check(Terms(max_unused=1, **terms))


def test_init_allows_no_credentials_unless_it_is_told_to(tmp_path, laptop, request):
    cloud = StandIn(tmp_path)
    request.addfinalizer(cloud.close)
    cloud.clouds = ["gcp"]
    assert "add --machine-credentials gcp" in terminal.preempt("init", "--cloud", status=1)
    terminal.preempt("init", "--cloud", "--machine-credentials", "gcp")
    cloud.clouds = ["aws", "gcp"]
    assert "So gcp is left out" in terminal.preempt("init", "--cloud")
    first, second = (load_profiles().options[name] for name in ("spot", "spot-2"))
    assert (first["infra"], first["machine_credentials"]) == (["gcp"], ["gcp"])
    assert second["infra"] == ["aws"] and "machine_credentials" not in second
