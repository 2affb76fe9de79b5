"""The job computes what the cell would compute in this kernel, whatever happened in it before."""

from rigs.bundles import result_in
from rigs.kernel import submitting


def test_cells_out_of_order_twice_and_half_way(kernel):
    kernel.run("def scale(x): return x * factor", "items = [1]", "factor = 2")
    kernel.run("items.append(len(items))", "items.append(len(items))", "factor = 3")
    kernel.fails(
        "items.append('before'[0]); factor += 1; 1 / 0; factor = 100\ndef scale(x): return 0"
    )
    kernel.fails("for i in range(5):\n    items.append(6 // (2 - i))")
    job = kernel.assert_same("result = [scale(item) for item in items]")
    assert result_in(job.logs()) == "[4, 4, 8, 'bbbb', 12, 24]"


def test_lambdas_closures_and_decorators(kernel):
    kernel.run(
        """
        import functools
        def counter(start):
            def count():
                nonlocal start
                start += 1
                return start
            return count, lambda: start
        def doubled(function):
            @functools.wraps(function)
            def wrapper(*args): return 2 * function(*args)
            return wrapper
        @doubled
        @functools.lru_cache(maxsize=None)
        def fib(n): return n if n < 2 else fib(n - 1) + fib(n - 2)
        """,
        "count, peek = counter(10)\ncount()",
        "powers = [lambda x, n=n: x ** n for n in range(3)]; up, down = (lambda x: x + 1), (lambda x: x - 1)",
        "add5 = functools.partial(lambda a, b: a + b + OFFSET, 5)\nOFFSET = 100",
    )
    cell = """
        result = []
        for i in range(3):
            tick()
            result.append((count(), peek(), fib(i + 3), powers[i](3), up(i), down(i), add5(i), fib.__name__))
    """
    kernel.assert_same(cell, fate="1n 1n")


def test_dataclasses_enums_and_subclasses(kernel):
    kernel.run(
        """
        import abc, enum, typing
        from dataclasses import dataclass, field, asdict
        class Mode(enum.Enum):
            FAST = enum.auto()
            SLOW = enum.auto()
        @dataclass(frozen=True)
        class Config:
            rate: float = 0.1
            mode: Mode = Mode.FAST
            tags: tuple = field(default_factory=tuple)
        class Point(typing.NamedTuple):
            x: int
            y: int = 2
        class Shape(abc.ABC):
            registry = {}
            def __init_subclass__(cls): Shape.registry[cls.__name__] = cls
            @abc.abstractmethod
            def area(self): ...
            @property
            def twice(self): return 2 * self.area()
        """,
        """
        class Square(Shape):
            __slots__ = ("side",)
            def __init__(self, side): super().__init__(); self.side = side
            def area(self): return self.side ** 2
            @classmethod
            def unit(cls): return cls(1)
        config, square, point = Config(mode=Mode.SLOW), Square(3), Point(1)
        """,
        "Square.colour = 'red'\nSquare.perimeter = lambda self: 4 * self.side",
    )
    kernel.assert_same("""
        result = (asdict(config), config.mode is Mode.SLOW, config == Config(0.1, Mode.SLOW), point._asdict(),
                  square.twice, isinstance(square, Shape), Square.unit().perimeter(), square.colour,
                  Shape.registry["Square"] is Square, list(Shape.registry))
    """)


def test_an_instance_keeps_the_class_that_has_since_been_redefined(kernel):
    kernel.run(
        "class Model:\n    size = 1\n    def run(self): return 'old', self.size", "old = Model()"
    )
    kernel.run(
        "class Model:\n    size = 2\n    def run(self): return 'new', self.size", "new = Model()"
    )
    kernel.run("def f(): return 1", "first = f", "def f(): return 2")
    cell = """
        result = []
        for i in range(2):
            tick(); result.append((old.run(), new.run(), isinstance(old, Model), isinstance(new, Model), first(), f()))
    """
    job = kernel.assert_same(cell, fate="1n")
    assert "('old', 1), ('new', 2), False, True, 1, 2" in job.logs()


def test_star_imports_and_patched_modules(kernel):
    kernel.run("from math import *", "from os.path import *\nimport json, os.path, xml.dom.minidom")
    kernel.run("e = 5\njson.marker = 7")
    kernel.assert_same("""
        from itertools import *
        result = sqrt(pi), e, basename("a/b"), list(repeat(1, 2)), json.marker, xml.dom.minidom.__name__
    """)


def test_time_capture_shell_lines_and_env(kernel):
    kernel.run("%env STAGE=warm up", "%time a = 1", "%%time\nb = 2\ndef f(x): return x + b")
    kernel.run("%%capture\ndef g(): return 3", "words = !echo one two")
    job = kernel.assert_same(
        """
        import os
        %env INNER=yes
        result = []
        for i in range(2):
            tick()
            %time value = f(i) + a + g()
            !echo "shell says {value} and $b"
            said = !printenv STAGE
            result.append((value, list(said), list(words), os.environ["INNER"]))
    """,
        fate="1n",
    )
    assert "shell says 7 and 2" in job.logs()
    assert job.logs().count("Wall time") == 2


def test_a_submitted_cell_may_be_timed(kernel):
    job = kernel.finish("%%time\nresult = 0\nfor i in range(3):\n    result += i")
    assert "Wall time" in job.logs()
    assert result_in(job.logs()) == "3"


def test_top_level_await(kernel):
    kernel.run("import asyncio\nasync def fetch(n):\n    await asyncio.sleep(0)\n    return n * 2")
    kernel.run("base = await fetch(5)")
    cell = "result = []\nfor i in range(3):\n    tick()\n    result.append(base + await fetch(i))"
    kernel.assert_same(cell, fate="1n 1n")


def test_cells_from_before_the_extension_was_loaded(new_kernel):
    kernel = new_kernel(load=False)
    kernel.run("class A:\n    def f(self): return n", "a, n = A(), 4", "%load_ext jupyter_preempt")
    kernel.run("def g(): return 1", "%reload_ext jupyter_preempt", "def h():\n    return 1 / 0")
    kernel.assert_same("result = a.f() + g()")
    assert "(cell 6, line 2)" in kernel.refuses(submitting("h()", "--wait --name other"))


def test_values_are_frozen_and_the_kernel_is_left_untouched(kernel):
    kernel.run("""
        import random, numpy as np
        random.seed(1); np.random.seed(2)
        data, rng = np.zeros(3), np.random.default_rng(3)
        def state(): return random.getstate(), np.random.get_state()[1].tolist(), rng.bit_generator.state, data.tolist()
    """)
    before = kernel.value("state(), sorted(n for n in globals() if n[0] != '_')")
    cell = "import time\ntime.sleep(0.5)\ndata += 1\nresult = data.tolist(), random.random(), np.random.rand(), rng.random()"
    kernel.submit(cell, "--name frozen")
    assert kernel.value("state(), sorted(n for n in globals() if n[0] != '_')") == before
    kernel.run(
        cell, "here = result", "data += 100", "%preempt wait frozen", "%preempt pull frozen result"
    )
    assert kernel.value("result") == kernel.value("here")


def test_values_that_share_memory_travel_together(kernel):
    kernel.run("""
        import numpy as np, pandas as pd
        whole = np.arange(6.0); part = whole[2:4]; holder = {"part": part}
        frame = pd.DataFrame({"x": [1, 2, 3], "y": list("abc")}); limit = 1
    """)
    assert "together with" in kernel.submit("print(whole, holder)", "--dry-run").text
    kernel.assert_same(
        "holder['part'] += 10\nresult = whole.tolist(), frame.query('x > @limit').y.tolist()"
    )


def test_what_a_notebook_shows_goes_to_the_log_and_to_figures(kernel, folder):
    kernel.run(
        "%matplotlib inline\nimport matplotlib.pyplot as plt\nfrom tqdm.notebook import tqdm"
    )
    kernel.run("from IPython.display import Markdown, clear_output")
    cell = """
        for epoch in tqdm(range(2), desc="epochs"):
            tick(); clear_output(wait=True)
            plt.plot([0, epoch]); plt.show()
            display({"epoch": epoch}, Markdown("**done**"))
        plt.figure(); plt.plot([1, 2])
        result = 1
    """
    job = kernel.finish(cell, fate="1n")
    assert all(text in job.logs() for text in ("epochs: 100%", "{'epoch': 1}", "**done**"))
    job.pull()
    pictures = sorted((folder / "figures").iterdir())
    assert [path.read_bytes()[:4] for path in pictures] == [b"\x89PNG"] * 3


def test_the_last_expression_is_shown(kernel):
    assert "'shown'" in kernel.submit("x = 'shown'\nx", "--wait").text
    assert "'hidden'" not in kernel.submit("y = 'hidden'\ny;", "--wait").text
