"""The position of a text file that `next()` has been called on."""

import random

import pytest

from jupyter_preempt.runner.state import text_position


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "gb18030"])
@pytest.mark.parametrize("newline", [None, "", "\n"])
def test_reading_goes_on_from_there(tmp_path, encoding, newline):
    draw = random.Random(0)
    text = "".join(draw.choices(["a", "é", "€", "𝄞", "\n", "\r\n", "\r"], k=40_000))
    path = tmp_path / "lines"
    path.write_bytes(text.encode(encoding))
    options = {"encoding": encoding, "newline": newline}
    with open(path, **options) as whole, open(path, **options) as file:
        lines, done = whole.readlines(), 0
        while done < len(lines):
            for line in lines[done : (done := done + draw.randint(1, 900))]:
                assert next(file) == line
            whole.seek(text_position.tell(file))
            assert whole.read() == "".join(lines[done:])
