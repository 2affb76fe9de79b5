"""A restored set goes on just as the saved one does."""

import pickle
import random
import sys

import pytest

from jupyter_preempt.runner.state import set_order


def change(members, draw):
    seen = []
    for _ in range(draw.randrange(80)):
        members.update(
            draw.randrange(-3, 10 ** draw.randrange(1, 5)) for _ in range(draw.randrange(4))
        )
        members.discard(draw.randrange(10))
        seen += [members.pop() for _ in range(min(len(members), draw.randrange(4)))]
    return seen, list(members)


def test_it_has_the_same_order_now_and_after_any_change():
    for seed in range(200):
        members = set()
        change(members, random.Random(seed))
        copy, layout = pickle.loads(pickle.dumps((members, set_order.layout_of(members))))
        assert layout is None or set_order.lay_out(copy, layout)
        assert sys.getsizeof(copy) == sys.getsizeof(members)
        assert change(copy, random.Random(-seed)) == change(members, random.Random(-seed))


@pytest.mark.parametrize("damage", ["other members", "other slots", "another Python"])
def test_a_layout_that_does_not_fit_is_refused_and_leaves_the_set_whole(damage, monkeypatch):
    members = set(range(0, 400, 3))
    is_used, *rest = set_order.layout_of(members)
    if damage == "other members":
        members.add(1)
    elif damage == "other slots":
        is_used = is_used[::-1]
    else:
        monkeypatch.setattr(set_order, "_removed_marker", lambda: None)
    before = list(members)
    assert not set_order.lay_out(members, (is_used, *rest))
    assert list(members) == before and all(number in members for number in before)
