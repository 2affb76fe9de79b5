"""Each cell is evicted after every step, and must end as its plain run does."""

import pytest

CELLS = {
    "nested loops": """
        import random
        random.seed(1)
        result = []
        for epoch in range(2):
            order = list(range(3))
            random.shuffle(order)
            for item in order:
                tick()
                result.append((epoch, item, random.random()))
            result.append(random.random())
    """,
    "loops in a row": """
        result, total = [], 0
        for a in "xy":
            tick(); result.append(a)
        total += 10
        result.append(total)
        while total < 13:
            tick(); total += 1
        total *= 2
        for key, value in {"p": 1, "q": 2}.items():
            tick(); result.append((key, value, total))
    """,
    "break, continue and else": """
        result = []
        for a in range(3):
            for b in range(3):
                tick()
                if b == 1: continue
                if a == 1: break
                result.append((a, b))
            else:
                for c in range(2):
                    tick(); result.append(("else", a, c))
        n = 0
        while n < 2:
            tick(); n += 1
        else:
            result.append("while else")
    """,
    "a while test with an effect": """
        pending, result = [0, 1, 2, 3, 4], []
        while (item := pending.pop()):
            tick(); result.append(item)
    """,
    "if, with the condition changed since": """
        result, mode = [], "a"
        if mode == "b":
            result.append("never")
        elif mode == "a":
            mode = "b"
            for i in range(3):
                tick(); result.append(i)
        else:
            result.append("never")
    """,
    "try": """
        result = []
        try:
            for i in range(4):
                tick(); result.append(1 / (2 - i))
        except ZeroDivisionError:
            result.append("caught")
        finally:
            result.append("finally")
        try:
            result.append("body")
        except ValueError:
            pass
        else:
            for i in range(2):
                tick(); result.append(i)
    """,
    "with the notebook's managers": """
        import contextlib
        result = []
        class Section:
            def __enter__(self): result.append("in"); return 5
            def __exit__(self, *error): result.append("out")
        @contextlib.contextmanager
        def scaled(factor):
            result.append("start")
            try:
                yield factor
            finally:
                result.append(("end", factor))
        with Section() as base, scaled(3) as factor:
            for i in range(3):
                tick(); base += 1; result.append(base * factor)
    """,
    "a function with locals": """
        def train(model, epochs, *, rate=0.5):
            history, best = [], None
            for epoch in range(epochs):
                for batch in range(2):
                    tick()
                    model["w"] += rate * (batch + 1)
                    history.append(model["w"])
                best = max(history)
            return history, best
        model = {"w": 0.0}
        history = train(model, 2)
        result = history, model
    """,
    "functions within functions, called in expressions": """
        made = []
        def make():
            made.append(len(made)); return [len(made)]
        def epoch(model):
            total = 0
            for i in range(2):
                tick(); model[0] += i + 1; total += model[0]
            return total
        def fit(model):
            return [epoch(model) + 1 for _ in range(2)]
        scores = {}
        for seed in range(2):
            scores[seed] = sum(fit(make())) + len(made)
        result = scores, made
    """,
    "methods, super and private names": """
        class Base:
            def fit(self, n):
                for i in range(n):
                    tick(); self.log.append(self.rate(i))
                return self
        class Trainer(Base):
            count = 0
            def __init__(self): self.log, self.__scale = [], 2
            def rate(self, i):
                Trainer.count += 1
                return i * self.__scale
            def fit(self, n):
                for _ in range(2):
                    self.__scale += 1
                    super().fit(n)
                return self
        result = Trainer().fit(2).log, Trainer.count
    """,
    "closures, nonlocal and global": """
        calls = 0
        def train():
            global calls
            seen = 0
            def note():
                nonlocal seen
                seen += 1
            hooks = [note, lambda: seen]
            for i in range(4):
                tick(); hooks[0](); calls += hooks[1]()
            return seen
        result = train(), calls
    """,
    "a decorated function": """
        import functools
        def counted(function):
            @functools.wraps(function)
            def wrapper(*args, **keywords):
                wrapper.calls += 1
                return function(*args, **keywords)
            wrapper.calls = 0
            return wrapper
        @counted
        def train(n):
            total = 0
            for i in range(n):
                tick(); total += i
            return total
        result = train(3), train(n=2), train.calls
    """,
    "recursion": """
        def walk(depth):
            found = []
            for i in range(2):
                tick()
                found += walk(depth - 1) if depth else [i]
            return [depth, *found]
        result = walk(1)
    """,
    "enumerate, zip and friends": """
        import itertools
        result = []
        for n, (a, b) in enumerate(zip("abc", itertools.count(5)), 1):
            tick(); result.append((n, a, b))
        for x in itertools.islice(itertools.cycle(reversed([1, 2])), 3):
            tick(); result.append(x)
        for x in map(str, filter(None, itertools.chain([0, 1], (2,)))):
            tick(); result.append(x)
        for pair in itertools.product("ab", [1]):
            tick(); result.append(pair)
    """,
    "a list that grows while it is iterated": """
        result = [3]
        for item in result:
            tick()
            if item: result.append(item - 1)
    """,
    "generators that share the loop's random numbers": """
        import random
        random.seed(2)
        def batches(data, size):
            random.shuffle(data)
            for start in range(0, len(data), size):
                yield [x + random.random() for x in data[start:start + size]]
        def twice(data):
            yield from batches(data, 2)
            yield from batches(data, 4)
        result = []
        for batch in twice([1, 2, 3, 4]):
            tick(); result.append((batch, random.random()))
        for value in (random.random() * i for i in range(3)):
            tick(); result.append(value + random.random())
    """,
    "an iterator in a variable": """
        def forever():
            n = 0
            while True:
                n += 1
                yield n * n
        stream, letters, result = forever(), iter("abcde"), []
        for step in range(4):
            tick(); result.append((next(stream), next(letters)))
    """,
    "an iterator class that rewinds": """
        class Batches:
            def __iter__(self): self.at = 0; return self
            def __next__(self):
                self.at += 1
                if self.at > 2: raise StopIteration
                return self.at
        data, result = Batches(), []
        for epoch in range(2):
            for n, item in enumerate(data):
                tick(); result.append((epoch, n, item))
    """,
    "a library's generator": """
        import heapq
        result = []
        for item in heapq.merge([1, 4, 5], [2, 3]):
            tick(); result.append(item)
    """,
    "aliases and cycles": """
        shared = []
        holder = {"a": shared, "b": shared}
        holder["self"] = holder
        add = shared.append
        for i in range(3):
            tick(); add(i); holder["self"]["a"].append(-i)
        result = holder["b"], holder["a"] is shared
    """,
    "dataclasses, enums and named tuples": """
        import collections, dataclasses, enum
        class Phase(enum.Enum):
            WARM = 1
            MAIN = 2
        @dataclasses.dataclass
        class State:
            phase: Phase = Phase.WARM
            seen: list = dataclasses.field(default_factory=list)
        Row = collections.namedtuple("Row", "i phase")
        state, counts = State(), collections.defaultdict(lambda: 10)
        for i in range(3):
            tick()
            state.seen.append(Row(i, state.phase is Phase.WARM))
            counts[state.phase] += 1
            state = dataclasses.replace(state, phase=Phase.MAIN)
        result = state, dict(counts), isinstance(state.seen[0], Row)
    """,
    "a deleted variable": """
        scratch = 1
        del scratch
        for i in range(2):
            tick()
        result = "scratch" in globals()
    """,
    "settings of the process": """
        import decimal, os
        os.makedirs("out"); os.chdir("out"); os.environ["STAGE"] = "two"
        decimal.getcontext().prec = 3
        result = []
        for i in range(3):
            tick()
            result.append((os.path.basename(os.getcwd()), os.environ["STAGE"], decimal.Decimal(1) / 3))
    """,
    "a thread pool": """
        from concurrent.futures import ThreadPoolExecutor
        result = []
        with ThreadPoolExecutor(2) as pool:
            for i in range(3):
                tick(); result.append(list(pool.map(abs, [-i, i])))
    """,
    "numpy": """
        import numpy as np
        np.random.seed(0)
        rng = np.random.default_rng(1)
        weights = np.zeros((4, 3))
        row, flipped = weights[1], weights[::-1].T
        for batch in np.arange(6).reshape(3, 2):
            tick()
            row += np.random.randn() * batch.sum()
            flipped[0] += rng.normal(size=4)
        result = weights.tolist()
    """,
    "tqdm": """
        from tqdm import trange
        from tqdm.auto import tqdm
        result = []
        for epoch in trange(2):
            bar = tqdm(enumerate("ab"), total=2)
            for n, letter in bar:
                tick(); bar.set_postfix(n=n); result.append((epoch, letter))
        with tqdm(total=2) as bar:
            while bar.n < 2:
                tick(); bar.update()
        result.append(bar.n)
    """,
}


@pytest.mark.parametrize("name", CELLS)
def test_evicted_after_every_step(cells, name):
    cells.assert_exact(CELLS[name])


def test_match(cells):
    cells.assert_exact("""
        result, job = [], {"kind": "train", "n": 3}
        match job:
            case {"kind": "train", "n": n}:
                job["kind"] = "other"
                for i in range(n):
                    tick(); result.append(i)
            case _:
                result.append("never")
    """)


def test_a_notice_loses_no_step(cells):
    code = "result = 0\nfor i in range(30):\n    tick(); print('step', i)"
    job = cells.assert_exact(code, fate="7n 9n", every="1h")
    assert job.resumed_at == [7, 16]
    assert [line for line in job.output.splitlines() if line.startswith("step")] == [
        f"step {i}" for i in range(30)
    ]


def test_a_kill_loses_one_interval_at_most(cells):
    code = "import time\nresult = 0\nfor i in range(40):\n    tick(); time.sleep(0.02); result += i"
    job = cells.assert_exact(code, fate="20", every=10)
    assert job.resumed_at == [10]


def test_a_cell_with_no_loop_says_so_and_runs_again(cells):
    job = cells.bundle("print('began')\ntick()\nresult = 1")
    assert any("runs again from its start" in n for n in cells.bundle("result = max(1, 2)").notes)
    assert job.finish("1").count("began") == 2


@pytest.mark.parametrize(
    ("code", "said"),
    [
        ("try: 1 / 0\nexcept Exception:\n    for i in range(3): tick()", "line 4"),
        ("def f():\n    for i in range(3): tick()\nassert f() is None", "`f` at cell 1, line 4"),
    ],
)
def test_a_loop_that_several_ranks_cannot_resume_is_named_before_the_job_runs(cells, code, said):
    assert any(said in note for note in cells.bundle(f"{code}\nresult = 0", ranks=2).notes)
    assert not cells.bundle(f"{code}\nresult = 0").notes


def test_state_that_cannot_be_saved_is_reported_at_the_first_checkpoint(cells):
    job = cells.bundle("""
        import threading
        helper = threading.Thread(target=threading.Event().wait, daemon=True); helper.start()
        for i in range(3):
            result = helper.is_alive()
    """)
    job.finish()
    assert "cell 1, line 4" in job.warnings[0]
    assert "`helper`" in job.warnings[0]


def test_an_iterator_that_replays_differently_is_reported(cells):
    job = cells.bundle("""
        import glob, os
        result = 0
        for name in "abc": open(name + ".txt", "w").close()
        for name in glob.iglob("*.txt"):
            tick(); os.remove(name)
    """)
    job.finish("2n")
    assert any("gave other items" in text for text in job.warnings)


def test_a_loop_may_set_the_items_of_the_mapping_that_it_runs_over(cells):
    """As when each tensor of a tokenizer's batch is moved to the device."""
    cells.assert_exact(
        """
        import collections
        batch = collections.UserDict(zip("abcdef", range(6)))
        for key, value in batch.items():
            tick(); batch[key] = value + 10
        result = [dict(batch)]
        for value in batch.values():
            tick(); batch["a"] += value; result.append(value)
        """,
        fate="4n 5n",
    )
