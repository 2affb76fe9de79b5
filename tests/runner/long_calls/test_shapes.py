"""A loop resumes whoever has written it, and wherever its call stands."""

import pytest
from rigs import parts
from rigs.long_calls import assert_no_work_is_repeated

SHAPES = {
    "for": "result = lib.each(work, range(14))",
    "while": "result = lib.until(work, 14)",
    "closure": "result = lib.by_closure(work, 14, start=5)",
    "recursion": "result = lib.recursive(work, 4)",
    "running generators": "result = lib.through_generators(work, 14)",
    "waiting generator": "result = lib.with_a_waiting_generator(work, 14)",
    "constructor": "result = lib.Model(work, 14).weights",
    "callable": "result = functools.partial(lib.Runner(), work)(items=range(14))",
    "one argument": "result = lib.Model(work, 0).grow(14)",
    "with blocks": "result = lib.in_blocks(work, 14), open('lines').read()",
    "blocks that add up": "result = lib.in_blocks_that_add_up(work, 14)",
    "try": "result = lib.catching(work, 14)",
    "except": "result = lib.while_handling(work, 14)",
    "own except": "try:\n    1 / 0\nexcept ZeroDivisionError as error:\n    result = [repr(error)]\n"
    "    for n in range(14):\n        result.append(work(n))",
    "next": "result = lib.by_next(work, 14)",
    "spent variable": "result = lib.with_a_spent_socket(work, 14)",
    "comprehension": "result = {n: work(n) for n in range(14) if n != 3}",
    "argument": "result = dict(a=random.random(), b=[1, *lib.each(work, range(14))], c=work())",
    "condition": "if work() + sum(lib.each(work, range(14))) > 0:\n    result = random.random()",
    "thrown away": "result = []\nlib.each(lambda n: result.append(work(n)), range(14))",
    "in a function": (
        "def main(count):\n"
        "    found = []\n"
        "    for fold in range(2):\n"
        "        with open('folds', 'a') as file:\n"
        "            found.append((fold, lib.each(work, range(count)), file.write('x')))\n"
        "    return found, open('folds').read()\n"
        "result = main(9)"
    ),
    "decorator": (
        "@lib.entry_point\n"
        "def main(count):\n"
        "    total = 0\n"
        "    for n in range(count):\n"
        "        total += work(n)\n"
        "    return total, lib.session()\n"
        "result = main(14)"
    ),
    "own generator": (
        "def rows():\n"
        "    for part in range(2):\n"
        "        yield lib.each(work, range(8))\n"
        "result = [row for row in rows()]"
    ),
    "list": "result = list(map(work, range(14)))",
    "sum": "result = sum(work(n) / 7 for n in range(14))",
}


@pytest.mark.parametrize("shape", SHAPES)
def test_a_long_call_goes_on_where_it_was(cells, shape):
    assert_no_work_is_repeated(cells, SHAPES[shape])


@pytest.mark.parametrize(
    ("version", "shapes"),
    [
        ("3.14", ["running generators", "with blocks", "comprehension"]),
        *(pytest.param(v, SHAPES, marks=pytest.mark.soak) for v in ("3.12", "3.13", "3.14")),
    ],
)
def test_it_does_so_in_the_other_pythons_frames(cells, version, shapes):
    code = "".join(f"{SHAPES[shape]}\nresults.append(result)\n" for shape in shapes)
    python = parts.tool(f"python{version}")
    job = assert_no_work_is_repeated(
        cells, f"results = []\n{code}result = results", python, "7n ..."
    )
    assert len(job.resumed_at) >= len(shapes)
