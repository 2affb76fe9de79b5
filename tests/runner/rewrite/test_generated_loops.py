"""Generated loop programs, killed at generated points, against their uninterrupted runs."""

import os

from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from rigs.bundles import result_in

PREFACE = """
import contextlib, itertools, random
random.seed(7)
result, total = [], 0
def note(*values):
    tick(); result.append((*values, random.randrange(1000)))
    return result[-1][-1]
def numbers(n):
    for i in range(n):
        yield i + random.randrange(5)
@contextlib.contextmanager
def section(name):
    result.append(("in", name))
    try: yield name
    finally: result.append(("out", name))
"""
ITERABLES = [
    "range(3)",
    "[4, 1]",
    "()",
    "numbers(2)",
    "random.sample(range(9), 2)",
    "(j * total % 7 for j in range(2))",
    "(a + b for a, b in enumerate(numbers(2)))",
    "map(sum, zip(itertools.count(), numbers(2)))",
    "{1: 2, 3: 4}.values()",
]


def indented(rows):
    return [f"    {row}" for row in rows]


@st.composite
def programs(draw):
    names = (f"v{number}" for number in range(1000))
    functions = []

    def block(depth, in_loop=False, in_function=False):
        count = draw(st.integers(1, 2))
        return [row for _ in range(count) for row in statement(depth, in_loop, in_function)]

    def statement(depth, in_loop, in_function, kinds=()):
        simple = ["work"] * 2 + ["break", "continue"] * in_loop + ["return"] * in_function
        compound = ["for", "for", "while", "if", "try", "with", "call", "comprehension"]
        kind, name = draw(st.sampled_from(kinds or (compound * bool(depth) + simple))), next(names)

        def inner(loop=in_loop):
            return indented(block(depth - 1, loop, in_function))

        if kind == "work":
            return [f"total = (total * 3 + note({name!r}, total)) % 1009"]
        if kind in ("break", "continue", "return"):
            return [f"if note({name!r}) % 3 == 0: {kind}{' total' * (kind == 'return')}"]
        if kind in ("for", "while"):
            head = [f"{name} = 0", f"while ({name} := {name} + 1) < 3:"]
            head = [f"for {name} in {draw(st.sampled_from(ITERABLES))}:"] if kind == "for" else head
            rows = [*head, f"    total += note({name})", *inner(loop=True)]
            return [*rows, "else:", *inner()] if draw(st.booleans()) else rows
        if kind == "if":
            return ["if random.random() < 0.6:", *inner(), "else:", *inner()]
        if kind == "with":
            return [f"with section({name!r}) as {name}:", *inner(), f"    note({name})"]
        if kind == "try":
            body = ["try:", *inner(), "    total //= total % 2"]
            rest = ["except ZeroDivisionError: total += 1", "else:", *inner()]
            return [*body, *rest, f"finally: result.append({name!r})"]
        functions.extend(
            [f"def {name}(total):", *indented([*block(depth - 1, False, True), "return total"])]
        )
        if kind == "call":
            return [f"total += random.randrange(9) + {name}(total)"]
        return [f"total = sum([{name}(total + k) for k in numbers(2)])"]

    body = statement(3, False, False, ["for", "while"]) + block(2)
    return "\n".join([PREFACE, *functions, *body, "result.append(total)"])


kills = st.lists(st.tuples(st.integers(1, 9), st.sampled_from(["", "n"])), min_size=2, max_size=4)


@settings(
    max_examples=int(os.environ.get("EXAMPLES", 15)),
    derandomize=True,
    database=None,
    deadline=None,
    suppress_health_check=list(HealthCheck),
)
@given(programs(), kills, st.integers(1, 3))
def test_any_program_killed_anywhere_ends_as_if_uninterrupted(cells, program, kills, every):
    job = cells.bundle(program, every=every)
    fate = " ".join(f"{ticks}{notice}" for ticks, notice in kills)
    assert result_in(job.finish(fate)) == cells.plainly(program)
    assert job.warnings == []
