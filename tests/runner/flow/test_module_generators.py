"""A generator from one of the user's modules goes on where it was."""

import pytest
from rigs.bundles import result_in

METERS = """
import sqlite3
class Logger:
    def __init__(self): self.losses, self.means = [], []
    def every(self, items, *more, scale=1):
        for item in (*items, *more):
            yield item * scale
            self.means.append(sum(self.losses) / len(self.losses))
    def __iter__(self):
        yield from self.every(range(2))
def rows():
    yield from sqlite3.connect(":memory:").execute("values (1), (2), (3)")
"""
CELL = """
logger = meters.Logger()
for number, item in enumerate(logger.every(range(3), 7, scale=2)):
    logger.losses.append(item + number); tick()
for item in logger:
    logger.losses.append(item); tick()
for (item,) in meters.rows():
    logger.losses.append(item); tick()
result = logger.losses, logger.means
"""


@pytest.mark.parametrize("is_seen_at_the_submit", [True, False])
def test_it_is_not_run_again_without_the_loops_body(
    cells, folder, tmp_path, monkeypatch, is_seen_at_the_submit
):
    """The cursor cannot be saved, so its generator is replayed."""
    monkeypatch.syspath_prepend(folder)
    place = folder if is_seen_at_the_submit else tmp_path / "elsewhere"
    place.mkdir(exist_ok=True)
    (place / "meters.py").write_text(METERS)
    finding = f"import sys; sys.path.append({str(place)!r}); meters = __import__('meters')"
    job = cells.bundle(("import meters" if is_seen_at_the_submit else finding) + CELL)
    assert result_in(job.finish("1n ...")) == cells.plainly(finding + CELL)
    assert len(job.resumed_at) > 5 and not job.warnings


def test_one_that_something_else_holds_is_not_copied(cells, folder, monkeypatch):
    monkeypatch.syspath_prepend(folder)
    (folder / "held.py").write_text(
        "def count(): yield from range(3)\nnumbers = count()\ndef get(): return numbers"
    )
    job = cells.bundle("import held\nfor first in held.get(): break\nresult = list(held.numbers)")
    assert result_in(job.finish()) == "[1, 2]"
