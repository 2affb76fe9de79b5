"""Lost and late answers, two supervisors with clocks that differ, their deaths, and a cancel at any time."""

from collections import Counter

import pytest
from rigs.seed import SEED
from rigs.simulation import World

from jupyter_preempt.model import rules
from jupyter_preempt.model.observations import Absent


def outcomes(count, monkeypatch):
    found = Counter()
    for seed in range(SEED * 10**6, SEED * 10**6 + count):
        world = World(seed, monkeypatch.setattr)
        try:
            world.run()
        except AssertionError as error:
            raise AssertionError("\n".join([f"seed {seed}: {error}", *world.story])) from error
        found[world.record.state] += 1
        found["recovered"] += len(world.reports) > 1
    return found


@pytest.mark.parametrize("count", [500, pytest.param(20_000, marks=pytest.mark.soak)])
def test_every_history_ends_well(count, monkeypatch):
    found = outcomes(count, monkeypatch)
    print(dict(found))
    assert min(found[kind] for kind in ("succeeded", "cancelled", "recovered")) > count / 10


def test_a_supervisor_that_does_not_wait_for_its_request_is_caught(monkeypatch):
    real = rules.next_action
    hasty = lambda job, facts, now: (  # noqa: E731
        rules.Close(rules.LOST) if isinstance(facts.seen, Absent) else real(job, facts, now)
    )
    monkeypatch.setattr(rules, "next_action", hasty)
    with pytest.raises(AssertionError, match=r"a second launch|outlives|has ended"):
        outcomes(500, monkeypatch)
