"""Telling a GPU's noise from lost state, and silence from a job's own pauses."""

import pytest

from jupyter_preempt.runner.system.silence import Activity, Silence
from jupyter_preempt.runner.verification.verdicts import Circumstances, judge

ON_A_GPU = Circumstances(lambda label: False, lambda label: False, is_noisy=True)


@pytest.mark.parametrize(
    ("first", "again", "witness", "outcome"),
    [
        (2.0, 2.0, 2.0, "verified"),
        (2.0, 2.0000002, 2.0000002, "noise"),
        (2.0, 2.002, 1.999, "noise"),
        (2.0, 2.002, 2.002, "differs"),
        (2.0, 3.0, 3.000001, "lost"),
        (2.0, 3.0, 2.4, "noise"),
    ],
)
def test_noise_sets_two_resumes_apart_and_lost_state_does_not(first, again, witness, outcome):
    runs = [{5: {"loss": value}} for value in (first, again, witness)]
    assert judge(4, *runs, ON_A_GPU).outcome == outcome


def test_a_difference_with_no_second_resume_proves_nothing():
    verdict = judge(4, {5: {"loss": 2.0}}, {5: {"loss": 3.0}}, {}, ON_A_GPU)
    assert verdict.outcome == "differs" and "at step 5, `loss` is 3 and was 2" in verdict.detail


def silent_for(seconds, grows, gpu=0, known=0):
    silence = Silence(None, known)
    for now in range(seconds):
        silence.look(
            now, Activity(0, 0, 0, 0)._replace(**{k: n * now for k, n in grows.items()}), gpu
        )
    return silence.is_too_long


@pytest.mark.parametrize("grows", [{"step": 1}, {"output": 1}, {"cpu": 0.1}, {"transferred": 9000}])
def test_any_sign_of_life_keeps_a_job_going(grows):
    assert not silent_for(700, grows)


def test_a_job_hangs_after_ten_minutes_unless_it_has_paused_so_long_before():
    assert silent_for(700, {"cpu": 0.005}) and not silent_for(590, {})
    assert not silent_for(700, {}, gpu=90) and not silent_for(700, {}, known=500)
