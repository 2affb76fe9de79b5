"""State that no variable leads to: each program has many kinds, and each kind has its own result."""

import ast
import os
import subprocess
import sys

import pytest
from rigs import parts, terminal
from rigs.bundles import result_in
from rigs.jobs import command

import jupyter_preempt as preempt

HELPER = """
import contextvars, dataclasses, functools, itertools, random, threading
ids, twice = itertools.count(), itertools.repeat("x", 99)
NOTHING = object()
rounds = 0
own, depth, local = random.Random(5), contextvars.ContextVar("depth", default=0), threading.local()
def counted(function):
    calls = 0
    @functools.wraps(function)
    def wrapper(*args):
        nonlocal calls; calls += 1; wrapper.last = args
        return function(*args), calls
    return wrapper
class Counter:
    total, _seen, by_setattr = 0, [], 0
    @classmethod
    def add(cls, n, *, log={}):
        cls.total += n; cls._seen.append(n); log[n] = cls.total
        return len(cls._seen), len(log)
    @staticmethod
    @functools.lru_cache(2)
    def draw(n): return own.random()
    @counted
    def method(self): return 0
class Once(type):
    made = {}
    def __call__(cls): return Once.made.get(cls) or Once.made.setdefault(cls, super().__call__())
class Only(metaclass=Once):
    n = 0
@dataclasses.dataclass
class Row:
    number: int = dataclasses.field(default_factory=itertools.count().__next__)
def make():
    n = 0
    def bump():
        nonlocal n; n += 1; return n
    return bump
bump = make()
def remember(x, seen=[], missing=NOTHING, turns=itertools.count()):
    seen.append(x); return len(seen), next(turns), missing is NOTHING
@counted
def double(x): return 2 * x
@functools.lru_cache(3, typed=True)
def noise(*args, **keywords): return own.random()
"""
SET_UP = """
import collections, contextvars, ctypes, dataclasses, functools, multiprocessing, random, threading
import helper
from helper import bump, noise
own = random.Random(1)
@functools.lru_cache(3)
def recent(key): return own.random()
@functools.cache
def table(): return {}
class Model:
    @functools.lru_cache(None)
    def weight(self, n): return own.random()
    @staticmethod
    def seen(n, log=[]): log.append(n); return len(log)
class Node:
    def __init__(self, n): self.n, self.key = n, id(self)
class Local(threading.local):
    def __init__(self, first): self.n = first
class Point(ctypes.Structure):
    _fields_ = [("x", ctypes.c_int), ("y", ctypes.c_double)]
def in_a_thread(function):
    got = []; thread = threading.Thread(target=lambda: got.append(function())); thread.start(); thread.join()
    return got
def in_a_child():
    with count.get_lock(): count.value += 1
    raw[1] += 0.5; points[1].x += 2
model, nodes, local = Model(), [Node(n) for n in range(70)], Local(first=7)
by_id, all_ids, pairs = {id(n): [0] for n in nodes}, [id(n) for n in nodes], {(id(nodes[0]), 1): 0}
held = {id(n): n for n in (Node(1), Node(2))}
pool, live, ties = set(range(0, 5000, 7)), set(), {-1, -2, (1, 2), 2.5}
frozen = frozenset(pool - set(range(4000)))
variable = contextvars.ContextVar("variable")
count, raw = multiprocessing.Value("i", 0), multiprocessing.RawArray("d", 3)
points, text = multiprocessing.Array(Point, 2), multiprocessing.Array("c", 4)
box = [helper.NOTHING, functools._NOT_FOUND, dataclasses._HAS_DEFAULT_FACTORY]
seen = collections.defaultdict(list)
def step(i):
    note = lambda **kinds: [seen[kind].append(value) for kind, value in kinds.items()]
    note(cache=(recent(i * i % 5), recent(0), tuple(recent.cache_info())), method=model.weight(i % 2))
    table()[i] = i; note(shared_result=len(table()), static=Model.seen(i))
    note(module_cache=(noise(i % 2, k=i % 3), noise(1.0), helper.noise(1), tuple(noise.cache_info())))
    note(closure=(bump(), helper.bump()), default=helper.remember(i), wrapper=(getattr(helper.double, "last", 0), helper.double(i)))
    note(cls=(helper.Counter.add(i), helper.Counter.total, helper.Counter.draw(i % 2), helper.Counter().method()))
    setattr(helper.Counter, "by_setattr", helper.Counter.by_setattr + 1); helper.Only().n += 1; vars(helper)["rounds"] += 1
    note(unseen=(helper.Counter.by_setattr, helper.rounds), once=helper.Only().n)
    note(count=(next(helper.ids), next(helper.twice), helper.twice.__length_hint__(), helper.Row().number))
    variable.set(variable.get(0) + 1); helper.depth.set(helper.depth.get() + 2); note(context=(variable.get(), helper.depth.get()))
    local.n += 1; helper.local.n = getattr(helper.local, "n", 0) + 1; note(local=(local.n, helper.local.n, in_a_thread(lambda: local.n)))
    child = multiprocessing.get_context("fork").Process(target=in_a_child); child.start(); child.join(); text[i % 4] = b"a"
    note(shared=(count.value, list(raw), points[1].x, text.value))
    by_id[id(nodes[i % 3])][0] += 1; pairs[id(nodes[0]), 1] += 1; nodes.append(Node(i)); by_id[nodes[-1].key] = [i]
    note(ids=([by_id[id(n)][0] for n in nodes], all_ids.index(id(nodes[69])), len(pairs), [k == id(n) for k, n in held.items()]))
    live.update(own.randrange(10**6) for _ in range(9)); live.difference_update(own.sample(list(live), 6)); ties.add(ties.pop())
    pool.add(7 * i); note(sets=(pool.pop(), pool.pop(), list(live), list(ties), list(frozen)))
    note(sentinels=[a is b for a, b in zip(box, (helper.NOTHING, functools._NOT_FOUND, dataclasses._HAS_DEFAULT_FACTORY))])
"""
LOOP = """
token = variable.set(10)
steps = set(range(2, 7))
for i in steps:
    tick(); step(i)
variable.reset(token)
result = {**seen, "token": variable.get(None)}
"""
IN_A_LIBRARY = "tinylib.Model().fit(5, step)\nresult = dict(seen)"


def assert_each_kind_agrees(output, expected):
    assert ast.literal_eval(result_in(output)) == ast.literal_eval(result_in(expected))


@pytest.mark.parametrize(
    ("python", "cell"),
    [
        pytest.param("", LOOP, id="loop", marks=pytest.mark.soak),
        pytest.param("", "import tinylib\n" + IN_A_LIBRARY, id="library"),
        pytest.param("python3.9", LOOP, id="3.9"),
        pytest.param("python3.14", LOOP, id="3.14"),
    ],
)
@pytest.mark.usefixtures("tinylib")
def test_a_script_keeps_it(folder, python, cell):
    python = parts.tool(python) if python else sys.executable
    (folder / "helper.py").write_text(HELPER)
    (folder / "train.py").write_text(
        f"from fate import tick\n{SET_UP}{cell}\nprint('RESULT', result)"
    )
    job = terminal.succeeds(
        command("python", "train.py", every=1, python=python, env=["FATE=2n 2s"])
    )
    assert job.logs().count("Resuming from") == 2
    env = {**os.environ, "PYTHONHASHSEED": "0"}
    assert_each_kind_agrees(
        job.logs(), subprocess.check_output([python, "train.py"], text=True, env=env)
    )
    assert not job.status()["warnings"] and not job.status()["notes"]


def test_a_job_goes_on_from_what_the_kernel_has(kernel, folder):
    (folder / "helper.py").write_text(HELPER)
    kernel.run("import helper\n" + SET_UP, "step(0); step(1)")
    job = kernel.finish(LOOP, fate="2n")
    assert_each_kind_agrees(job.logs(), kernel.run(LOOP + "print('RESULT', result)").text)
    assert not job.status()["warnings"] and not job.status()["notes"]


def test_the_options_of_libraries_go_to_the_job_and_survive_a_resume(kernel):
    kernel.run("""
        import csv, numpy as np, pandas as pd, scipy.stats
        pd.set_option("display.precision", 3); pd.options.display.max_rows = 7; csv.field_size_limit(5)
        np.set_printoptions(formatter={"int": lambda n: f"<{n}>"}); np.random.seed(0)
        normal, own = scipy.stats.norm(), scipy.stats.poisson(9)
        own.random_state = 3
    """)
    cell = """
        np.set_printoptions(precision=2, formatter=np.get_printoptions()["formatter"])
        pd.reset_option("display.max_rows")
        draws = []
        for i in range(4):
            tick(); draws += [normal.rvs(), own.rvs(), scipy.stats.beta.rvs(2, 3), np.random.rand()]
        result = draws, str(np.array([1 / 3])), str(np.arange(2)), csv.field_size_limit()
        result += pd.get_option("display.precision"), pd.get_option("display.max_rows")
    """
    assert not kernel.assert_same(cell, fate="2n").status()["warnings"]


def test_a_function_with_multiple_dispatch_goes_to_the_job_and_survives_a_resume(kernel):
    kernel.run("""
        import plum
        def of_a_number(value: int): return value + 1
        def of_texts(*values: str): return len(values)
        either = plum.Function(of_a_number).dispatch(of_a_number).dispatch(of_texts)
    """)
    cell = """
        result = []
        for i in range(4):
            tick(); result += [either(i), either("a", "b")]
    """
    assert not kernel.assert_same(cell, fate="2n").status()["warnings"]


def test_what_cannot_be_kept_is_named_at_the_first_checkpoint(cells, folder, monkeypatch):
    monkeypatch.syspath_prepend(folder)
    (folder / "stream.py").write_text("lines = (n for n in range(9))")
    job = cells.bundle("""
        import functools, os, stream
        from multiprocessing.shared_memory import SharedMemory
        segment = SharedMemory(create=True, size=8)
        class Node: pass
        @functools.cache
        def walk(n):
            next(begun := os.walk("."))
            return begun if n else n
        waiting, unordered = {Node() for _ in range(9)}, {Node() for _ in range(9)}
        for result in range(2):
            waiting.pop(); walk(0); walk(1); next(stream.lines); sorted(id(n) for n in unordered)
        segment.unlink(); segment.close()
    """)
    job.finish()
    assert len(job.warnings) == 4
    for name in ("`waiting`", "`walk`", "`stream.lines`", "`SharedMemory`"):
        assert name in " ".join(job.warnings)


def test_a_set_of_words_from_the_kernel_is_told_of(kernel):
    kernel.run("words, numbers = set('abc'), {3, 4}")
    told = kernel.submit("for n in numbers: pass\nfor word in words: pass").text
    assert "`words`" in told and "`numbers`" not in told


def test_from_takes_an_edited_modules_settings_and_drops_what_its_old_code_cached(kernel, folder):
    module = (
        "import functools\nclass Config: sizes = [{0}]\n@functools.cache\ndef scale(): return {0}\n"
    )
    cell = "result = []\nfor i in range(4):\n    tick(); result.append((*edited.Config.sizes, edited.scale()))"
    (folder / "edited.py").write_text(module.format(1))
    kernel.run("import edited, importlib")
    kernel.submit(cell, "--name a --every 1 --env FATE=2n --max-restarts 0")
    assert preempt.job("a").wait(60) == "stopped"
    (folder / "edited.py").write_text(module.format(22))
    kernel.run("importlib.reload(edited)")
    assert result_in(kernel.finish(cell, "--from a").logs()) == str([(1, 1)] * 2 + [(22, 22)] * 2)


def test_a_long_order_that_a_library_shuffles_in_place_is_replayed(cells):
    cells.assert_exact(
        """
        import random, numpy as np, forgetful
        random.seed(0); np.random.seed(0)
        rows, indexes, result = list(range(150_000)), np.arange(150_000), []
        for row, index in zip(forgetful.shuffled(rows, random.shuffle), forgetful.shuffled(indexes, np.random.shuffle)):
            result += [row, int(index)]; tick()
            if len(result) > 8: break
    """,
        fate="2n",
    )


def test_an_object_that_hides_its_class_does_not_end_the_job(cells):
    """An open `.npz` archive holds one."""
    job = cells.bundle("""
        import numpy as np
        np.savez("rows.npz", x=np.arange(4))
        archive, result = np.load("rows.npz"), []
        for i in range(4):
            result.append(int(archive["x"][i])); tick()
    """)
    assert result_in(job.finish("2n")) == "[0, 1, 2, 3]"
    assert job.resumed_at and not job.warnings


def test_the_generators_of_compiled_numba_code_come_from_the_kernel_and_resume(kernel):
    pytest.importorskip("numba")
    kernel.run(
        """
        import random, numba, numpy as np
        @numba.njit
        def seed(value): np.random.seed(value); random.seed(value)
        @numba.njit
        def draw(): return np.random.normal() + random.random()
        seed(1)
        result = [draw()]
    """
    )
    job = kernel.assert_same("for i in range(5):\n    result.append(draw()); tick()", fate="2n")
    assert not job.status()["notes"] and not job.status()["warnings"]


def test_a_modules_generator_that_has_not_started_goes_to_the_job(kernel, folder):
    (folder / "rows.py").write_text(
        "class Rows:\n"
        "    def __init__(self): self.items = [1, 2]\n"
        "    def __iter__(self): return (self.items[n] for n in range(2))\n"
        "    def scaled(self, by, *more, plus=0, **named):\n"
        "        for item in (*self.items, *more, *named.values()): yield item * by + plus\n"
    )
    kernel.run("import rows, torch\nheld = rows.Rows()\nmodel = torch.nn.Linear(1, 1)")
    # A training is never replayed, so these can only come by value.
    kernel.run(
        "for step in range(1):\n"
        "    model(torch.ones(1)).backward()\n"
        "    held.later = iter(held), held.scaled(2, 3, plus=1, last=4), model.parameters()"
    )
    cell = "held.items[0] = 5\nfirst, second, third = held.later\n"
    kernel.submit(cell + "print('RESULT', [*first, *second, next(third) is model.weight])")
    job = terminal.succeeds(preempt.jobs()[0])
    assert result_in(job.logs()) == "[5, 2, 11, 5, 7, 9, True]"


def test_a_masked_array_keeps_its_hard_mask_and_shares_its_data(cells):
    code = """
import numpy as np
data = np.arange(4.0)
masked = np.ma.array(data, mask=[1, 0, 0, 0], hard_mask=True)[:3]
for step in range(3):
    masked[step] = 9; tick()
result = data.tolist(), masked.tolist()
"""
    cells.assert_exact(code)
