import pytest

from jupyter_preempt.runner.checkpointing.checkpoint_interval import LONGEST, cost_of, interval

DAY = 86400


def test_a_write_costs_only_a_job_that_needs_the_cores():
    assert cost_of(0.1, 10, load=1) == pytest.approx(5.1)
    assert cost_of(0.1, 10, load=0) == pytest.approx(0.6)


def test_a_known_rate_of_evictions_gives_young_and_dalys_interval():
    assert interval(3, 3, age=500, ran=100 * 600, evictions=99) == pytest.approx(60, rel=0.01)


def test_cheap_checkpoints_are_frequent_at_first_and_rare_after_a_calm_day():
    assert interval(0.04, 0.3, age=60, ran=60, evictions=0) == pytest.approx(8.3, rel=0.01)
    assert interval(0.04, 0.3, age=DAY, ran=DAY, evictions=0) == pytest.approx(83.5, rel=0.01)


def test_a_slow_disk_is_mostly_left_alone():
    assert interval(2, 30, age=3600, ran=3600, evictions=0) == 300
    assert interval(60, 60, age=DAY, ran=DAY, evictions=0) == LONGEST
