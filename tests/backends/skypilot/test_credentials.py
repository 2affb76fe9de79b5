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
        ("aws gcp azure vast", {}, "gcp", "aws azure vast"),
        ("azure nebius", {}, "azure:none", ""),
        ("aws", {"never_withheld": ["runpod"]}, "", "runpod"),
        ("aws", {"key_files": ["~/.cache/huggingface/token"]}, "runpod", "huggingface"),
        ("aws", {"key_files": ["~/.lambda_cloud/lambda_keys"]}, "Lambda", ""),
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
        assert set(refusal.value.names) == {*spec.machine_credentials, *needed.split()}
        spec = allowing(*refusal.value.names)
    notes = credentials.check(spec, enabled, clouds)
    assert len(notes) >= len(needed.split())


@pytest.mark.parametrize(
    ("enabled", "allowed", "used"),
    [
        ("aws gcp azure vast", "", "aws"),
        ("aws gcp kubernetes", "", "kubernetes"),
        ("aws gcp kubernetes", "aws", "aws kubernetes"),
        ("aws gcp", "aws gcp", "aws gcp"),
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
        ("aws", "aws", None, {}),
        ("aws ssh", "aws aws:narrow", None, {"kubernetes": "NONE"}),
        ("kubernetes azure", "k8s:jobs azure:none", None, {"kubernetes": "jobs", "azure": "none"}),
        ("kubernetes", "kubernetes", None, {}),
    ],
)
def test_the_roles_that_skypilot_is_told_to_give(clouds, allowed, aws_profile, identities):
    grant = credentials.grant_for(allowing(*allowed.split()), clouds.split())
    assert grant.aws_profile == aws_profile
    assert {c: told["remote_identity"] for c, told in grant.task_config.items()} == identities


def test_a_bucket_is_not_left_to_a_role_that_the_machine_lacks():
    with pytest.raises(PreemptError, match="needs a role"):
        credentials.check(allowing(storage_role="machine"), Enabled(["aws"]), ["aws"])
    assert not credentials.check(allowing("aws:a", storage_role="machine"), Enabled([]), ["aws"])


@pytest.mark.parametrize(
    "value", [True, "true", "*", "gcp:mine", "aws:", "aws:a\nb: c", "aws:{{x}}"]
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
        ([f"/keys/{'long ' * 40}.json"], None, {}, "add keys to"),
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
