import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from jupyter_preempt.formats.run_layout import RunLayout
from jupyter_preempt.views import lines


def write(layout, number, data):
    layout.attempt(number).mkdir(parents=True, exist_ok=True)
    with open(layout.log(number), "ab") as log:
        log.write(data)


def all_pages(layout, **options):
    found, before = lines.page(layout, **options)
    while before:
        earlier, before = lines.page(layout, before, **options)
        found = earlier + found
    return found


@pytest.mark.parametrize(
    ("raw", "text"),
    [
        (b"10%\r100%\r", "100%"),
        (b"1/9\b\b\b2/9", "2/9"),
        (b"\x1b[1;31mred\x1b[0m\x1b[2J\x1b]8;;http://a\x07\x00\tb", "\x1b[1;31mred\x1b[0m\tb"),
        (b"\xff<b>", "\ufffd<b>"),
        (b"x" * 9999, "x" * 2000 + "…"),
    ],
)
def test_a_line_is_what_a_terminal_would_show(raw, text):
    assert lines.shown(raw) == text


@settings(derandomize=True, deadline=None, max_examples=60, database=None)
@given(st.lists(st.tuples(st.booleans(), st.text("aÉ\n\r", max_size=9)), max_size=9))
def test_following_and_paging_give_every_line_once(tmp_path_factory, writes):
    layout, number = RunLayout(tmp_path_factory.mktemp("run")), 1
    tail, followed = lines.Tail(layout, 400), {}
    for evicted, text in writes:
        write(layout, number := number + evicted, text.encode())
        followed.update((line[:2], line[2]) for line in (tail.news() or {"lines": []})["lines"])
    logs = [layout.log(n).read_bytes() for n in layout.attempt_numbers()]
    plain = [
        lines.shown(row) for log in logs if log for row in log.removesuffix(b"\n").split(b"\n")
    ]
    assert list(followed.values()) == plain == [text for *_, text in all_pages(layout, count=2)]


def test_a_huge_log_is_read_only_at_its_end_and_searched_throughout(tmp_path):
    layout = RunLayout(tmp_path)
    write(layout, 1, "a \x1b[31mNée\x1b[0mdle\n".encode() + b"hay\n" * 300_000)
    assert [line[:2] for line in all_pages(layout, find="NÉEDLE")] == [(1, 0)]
    write(layout, 2, b"")
    with open(layout.log(2), "r+b") as log:
        log.truncate(1 << 40)  # Sparse, and far too long to read.
    write(layout, 2, b"\r99%")
    tail = lines.Tail(layout, 6)
    assert [text for *_, text in tail.news()["lines"]] == ["99%"]
    write(layout, 2, b"\n" + b"".join(b"%d\n" % n for n in range(10_000)))
    flood = tail.news()
    assert flood["whole"] and [int(text) for *_, text in flood["lines"]] == [*range(9994, 10_000)]
    assert tail.news() is None
