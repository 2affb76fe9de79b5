"""Objects that are linked deeper than Python's limit on recursion are saved like any others."""

import sys
import threading

import pytest

from jupyter_preempt.runner.state import deep_stack
from jupyter_preempt.runner.state.packing import Packer, Packing, why_unsaveable

LINEAGE = """
import random
class Individual:
    def __init__(self, parent):
        self.parent, self.children = parent, []
        self.gene = random.random() + (parent.gene if parent else 0)
        if parent:
            parent.children.append(self)
def ancestors(one):
    while one:
        yield one
        one = one.parent
random.seed(0)
best, path = None, ()
for _ in range(3000):
    best, path = Individual(best), (path, random.random())
"""
MORE = """
for generation in range(4):
    best, path = Individual(best), (path, random.random()); tick()
result = sum(one.gene for one in ancestors(best)), path[0][0][0][0][0][1]
result += (all(one.parent.children[0] is one for one in ancestors(best) if one.parent),)
"""


def test_a_long_lineage_goes_to_the_job_resumes_and_is_pulled(kernel):
    kernel.run(LINEAGE)
    job = kernel.assert_same(MORE, fate="2n")
    assert not job.status()["warnings"]
    kernel.run("mine = best", f"%preempt pull {job.id} best")
    assert kernel.value("best is not mine and len(list(ancestors(best)))") == 3004


seen_in = set()


class Link:
    def __init__(self, rest):
        self.rest = rest

    def __getstate__(self):
        seen_in.add((threading.get_ident(), sys.getrecursionlimit()))
        return self.spend_levels(30)

    def spend_levels(self, levels):
        return self.spend_levels(levels - 1) if levels else vars(self)


def chain(length, end=None):
    for _ in range(length):
        end = Link(end)
    return end


def test_the_objects_own_code_runs_where_it_would_and_is_not_blamed_for_the_depth():
    packer = Packer(Packing({}, lenient=True)).add(chain(2000))
    assert "missing" not in packer.found
    assert len(packer.objects_of(lambda kind: kind is Link)) == 2000
    assert seen_in == {(threading.get_ident(), sys.getrecursionlimit())}


def test_what_cannot_be_saved_is_named_at_any_depth():
    next(begun := (n for n in "ab"))
    reason = why_unsaveable(chain(2000, end=begun), Packing({}))
    assert reason == why_unsaveable(chain(2, end=begun), Packing({}))
    assert "generator" in reason


@pytest.mark.skipif(sys.version_info >= (3, 14), reason="the stack's size is the only limit")
def test_past_the_limit_it_is_refused(monkeypatch):
    monkeypatch.setattr(deep_stack, "_LEVELS", 1000)
    assert why_unsaveable(chain(2000), Packing({})) == "is nested too deeply"
