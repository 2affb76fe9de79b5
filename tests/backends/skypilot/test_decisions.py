"""What is chosen, refused and concluded, with plain values."""

import json
import types

import pytest
from rigs import terminal
from rigs.jobs import configure

from jupyter_preempt import PreemptError
from jupyter_preempt.backends.skypilot import bucket_link, shopping, task, verdicts
from jupyter_preempt.backends.skypilot.sdk import Enabled, GpuOffer, ManagedJob, Offer
from jupyter_preempt.formats.bucket_mail import KEY_EXPIRES, UNUSED, MachineReport, Terms, price_at
from jupyter_preempt.model.observations import Cause
from jupyter_preempt.model.spec import Gpus, Spec
from jupyter_preempt.runner.pod.folder import DOOMED, MAX_COST
from jupyter_preempt.runner.skypilot import limits
from jupyter_preempt.sync.bucket_access import access_for

PRICES = {"aws/east/a": 1.0, "aws/east/b": 2.0, "aws/west/a": 3.0, "gcp/north/a": 4.0}


def sky():
    def offers(resources, infra):
        prices = {place: price for place, price in PRICES.items() if place.startswith("aws")}
        return [Offer({**resources, "infra": "aws"}, prices, "g6")], {}

    kinds = [("K80", 1, 0.1), ("L4", 1, 0.3), ("T4", 4, 0.2), ("A10G", 1, 0.4)]
    return types.SimpleNamespace(
        enabled=lambda: Enabled(["aws"]),
        offers=offers,
        gpus=lambda clouds: [GpuOffer(name, "aws", n, 9.0, spot) for name, n, spot in kinds],
    )


def test_max_price_rules_out_each_dearer_zone():
    choice = shopping.choose(sky(), Spec(max_price=2))
    assert [wanted["infra"] for wanted in choice.resources] == ["aws/east/a", "aws/east/b"]
    assert "$1 to $2 an hour" in choice.notes[0]
    with pytest.raises(PreemptError, match="raise `max-price`"):
        shopping.choose(sky(), Spec(max_price=0.5))


def test_gpus_of_no_type_are_the_cheapest_recent_ones():
    (wanted,) = shopping.choose(sky(), Spec(gpus=Gpus(count=1), spot=True)).resources
    assert wanted["accelerators"] == "L4:1"


def test_a_cloud_that_is_not_enabled_is_refused():
    with pytest.raises(PreemptError, match=r"`infra` names awz.*`sky check`"):
        shopping.choose(sky(), Spec(infra=["awz/east"]))


def test_a_dry_run_shows_the_task_before_skypilot_is_set_up_and_a_submit_is_refused(
    tmp_path, monkeypatch
):
    answer = {"result": {"clouds": []}}
    (tmp_path / "python").write_text(f"#!/bin/sh\necho '{json.dumps(answer)}'\n")
    (tmp_path / "sky").write_text(f"#!{tmp_path}/python\n")
    for name in ("python", "sky"):
        (tmp_path / name).chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path), prepend=":")
    monkeypatch.setenv("MY_TOKEN", "opaque-0123456789")
    configure(
        'default = "c"', "[profiles.c]", 'backend = "skypilot"', f'storage = "file://{tmp_path}"'
    )
    words = ["submit", "--gpus", "l4:1", "--secret", "MY_TOKEN"]
    said = terminal.preempt(*words, "--dry-run", "--", "true")
    assert "accelerators: l4:1" in said and "no cloud enabled" in said and "opaque" not in said
    assert "no cloud enabled" in terminal.preempt(*words, "--", "true", status=1)


@pytest.mark.parametrize(
    ("place", "price"), [("aws/east/a", 1), ("aws/east/z", 2), ("aws/south", 3), ("other", 4)]
)
def test_a_place_that_is_not_listed_is_never_taken_for_cheap(place, price):
    assert price_at(PRICES, place) == price


def test_a_machine_counts_earlier_launches_and_the_controller_towards_max_cost():
    terms = Terms(max_unused=60, max_cost=10, spent=4, began=0, controller_price=1)
    assert limits.reason_to_stop(terms, spent=3.8, price=2, now=7200) is None
    assert limits.reason_to_stop(terms, spent=3.95, price=2, now=7200) == MAX_COST


def test_a_rented_controller_waits_no_longer_than_the_key_and_the_money_last():
    def wait(**terms):
        return task.longest_wait(Terms(**{"max_unused": 1, "controller_price": 0.25, **terms}))

    assert wait(max_cost=3, spent=1) == 8 * 3600 and wait(began=100, leave_at=700) == 600
    assert wait() == 3 * 86400 and wait(controller_price=0) is None
    detail = "Cancelled: task did not start within job.wait_for_scheduling_timeout=8h"
    assert (
        verdicts.ending(None, ManagedJob(1, "CANCELLED", detail), [], "").cause is Cause.TAKEN_AWAY
    )


def test_a_machine_saves_before_its_key_expires_and_then_goes_whatever_it_has():
    terms = Terms(max_unused=500, leave_at=90, expires=100)
    assert [limits.reason_to_stop(terms, 0, 0, now) for now in (89, 90)] == [None, KEY_EXPIRES]
    assert [limits.reason_to_give_up(terms, 0, now) for now in (99, 100)] == [None, KEY_EXPIRES]
    assert limits.reason_to_give_up(Terms(max_unused=50), used=10, now=61) == UNUSED


@pytest.mark.parametrize(
    ("state", "over", "output", "cause"),
    [
        ("SUCCEEDED", "it has succeeded", "", Cause.UNKNOWN),
        ("FAILED", MAX_COST, "", Cause.AT_LIMIT),
        ("FAILED", KEY_EXPIRES, "", Cause.TAKEN_AWAY),
        ("FAILED", DOOMED, f"The job does not start: {KEY_EXPIRES}.", Cause.TAKEN_AWAY),
        ("FAILED", None, f"The machine gives up: {UNUSED}.", Cause.AT_LIMIT),
        ("FAILED", None, "Killed", Cause.UNKNOWN),
        ("FAILED_CONTROLLER", None, "", Cause.UNKNOWN),
        ("FAILED_PRECHECKS", None, "", Cause.REFUSED),
        ("CANCELLED", DOOMED, "", Cause.CANCELLED),
    ],
)
def test_how_a_launch_has_ended(state, over, output, cause):
    job = types.SimpleNamespace(id="a", spec=Spec(max_cost=1))
    reports = [MachineReport("aws", 0, 1, over=over)]
    assert verdicts.ending(job, ManagedJob(1, state), reports, output).cause is cause


@pytest.mark.parametrize(
    "fields", ['"since": NaN, "until": 1', '"since": "x", "until": 1', '"until": 1']
)
def test_a_machines_report_that_makes_no_sense_is_not_taken(fields):
    with pytest.raises(ValueError):
        bucket_link._parse(f'{{"format": 1, "place": "aws", {fields}}}')


@pytest.mark.parametrize(("url", "advice"), [("gs://b/j", "service account"), ("az://b/j", "SAS")])
def test_the_other_clouds_buckets_need_a_key_that_is_set_aside(url, advice):
    own = {"GOOGLE_APPLICATION_CREDENTIALS": "key.json", "AZURE_STORAGE_ACCOUNT_KEY": "mine"}
    with pytest.raises(PreemptError, match=advice):
        access_for(Spec(storage=url), url, None, own)


def test_a_users_own_google_login_is_not_taken_for_a_key(tmp_path):
    (tmp_path / "key").write_text('{"type": "authorized_user"}')
    variables = {"PREEMPT_POD_GOOGLE_APPLICATION_CREDENTIALS": str(tmp_path / "key")}
    with pytest.raises(PreemptError, match="not a service account's key"):
        access_for(Spec(), "gs://b/j", None, variables)
