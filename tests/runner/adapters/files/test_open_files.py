"""Readers and writers that stay open across a loop end with what they have in a plain run."""

import pytest
from rigs import open_files, parts
from rigs.open_files import ALL, IN_A_CELL, IN_A_LIBRARY, IN_PREEMPT_LOOP

LOOPS = {"cell": IN_A_CELL, "library": IN_A_LIBRARY, "preempt.loop": IN_PREEMPT_LOOP}
# Each kill comes after a step that no checkpoint holds.
KILLS_AND_A_NOTICE = "6 1n 4"


@pytest.mark.soak
@pytest.mark.parametrize("loop", LOOPS)
@pytest.mark.parametrize("name", ALL)
def test_each(cells, tinylib, name, loop):
    open_files.assert_exact(cells, {name: ALL[name]}, KILLS_AND_A_NOTICE, LOOPS[loop])
