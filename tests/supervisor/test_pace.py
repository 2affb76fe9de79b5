import contextlib

import pytest

from jupyter_preempt.supervisor import pace


@pytest.fixture
def calls(monkeypatch):
    """The times of the calls in ten minutes, on a clock of the test's own."""

    def run(takes=0.0, fails=False, news=lambda now: 0):
        clock, made, pacer = [0.0], [], pace.Pace(1, 30)
        monkeypatch.setattr(pace.time, "monotonic", lambda: clock[0])
        while clock[0] < 600:
            if pacer.is_due(news(clock[0]), clock[0]):
                made.append(clock[0])
                with contextlib.suppress(OSError), pacer.calling():
                    clock[0] += takes
                    if fails:
                        raise OSError
            clock[0] += 0.25
        return made

    return run


def test_calls_thin_out_while_nothing_changes_and_follow_news_at_once(calls):
    made = calls(news=lambda now: now >= 500)
    assert made[1] - made[0] == 1
    assert len([at for at in made if 200 <= at < 500]) == 10
    assert any(500 <= at <= 500.5 for at in made)


def test_a_slow_controller_is_left_alone_most_of_the_time(calls):
    assert len(calls(takes=10)) <= 6


def test_a_controller_that_is_away_is_asked_about_once_a_minute(calls):
    assert len([at for at in calls(fails=True, news=lambda now: now) if at > 120]) <= 8
