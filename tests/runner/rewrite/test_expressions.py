"""A call that has a loop is resumed wherever in a statement it stands."""

import pytest

PREFACE = """
import contextlib, types
result = []
def f(value):
    for step in range(2):
        tick()
    result.append(("called", str(value)[:20]))
    return value
def g(*given, **named):
    return given, named
box, rows, table = types.SimpleNamespace(n=1), list(range(9)), {"a": 1}
"""
FORMS = {
    "assignment expressions": """
if (low := f(3)) < 4: result.append(low)
while (count := f(len(result))) < 4: pass
result.append([count := f(5), count, (other := count + f(1)) + other])
result.append([last := f(n) for n in range(2) if (kept := f(n + 1))] + [last, kept])
""",
    "targets": """
rows[f(1)] = f(2)
rows[f(0):f(2)] += f([7])
f(box).n += f(box.n)
first, *rest = head, *_ = f([1, 2, 3])
noted: int = f(4)
del rows[f(0)], f(table)["a"]
for rows[f(0)] in f([5, 6]): result.append(rows[0])
result.append((rows, box.n, first, rest, head, noted, table))
""",
    "arguments and displays": """
result.append(g(*rows[:2], f(1), *f([2]), key=f(3), **f({"b": 4})))
result.append(g(**table, later=f(table.update(a=2))))
result.append({**table, f("k"): f(table.update(a=3)), **f({"z": 0})})
result.append((f"{f(1.5):>{f(6)}.{f(2)}f}|{f('x')!r}", rows[f(1)::f(3)], -f(1) ** f(2)))
result.append(({f(n): f(-n) for n in f(range(2))}, f(0) or f(1) and f(2), f(1) if f(0) else f(2)))
""",
    "other statements": """
assert f(1), f("never")
try: raise f(ValueError("a")) from f(KeyError("b"))
except ValueError as error: result.append((str(error), str(error.__cause__)))
with f(contextlib.nullcontext(1)) as one, contextlib.nullcontext(f(one + 1)) as two:
    result.append((one, two, f(1) < f(2) < f(3)))
def made(value=f(8)): return value
result.append((made(), (lambda value=f(9): value)()))
match f([1, 2]):
    case [one, two] if f(one > two): result.append("falls")
    case [one, two] if (total := f(one + two)): result.append(total)
""",
}


@pytest.mark.parametrize("name", FORMS)
def test_each_part_is_evaluated_once_and_in_order(name, cells):
    cells.assert_exact(PREFACE + FORMS[name], fate="3n ...")
