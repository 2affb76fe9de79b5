"""A library with no adapter keeps its own checkpoints when its cell is evicted."""

import pytest
from rigs import terminal
from rigs.bundles import result_in
from rigs.jobs import command

LIBRARY = """
import json, os, time
from pathlib import Path
from fate import tick

def train(name):
    saved = sorted(Path("out").glob(name.format("*")))
    first = json.loads(saved[-1].read_text()) if saved else 0
    for step in range(first + 1, 7):
        path = Path("out", name.format(step))
        path.parent.mkdir(parents=True, exist_ok=True)
        Path("out/.new").write_text(json.dumps(step)); os.replace("out/.new", path)
        time.sleep(0.3); tick()
    return first
"""


@pytest.mark.parametrize(
    ("name", "before", "options"),
    [
        ("checkpoint-{}/state.json", "", {}),
        ("checkpoint-{}/state.json", "for warm_up in range(2): pass", {}),
        ("state-{}.json", "", {"watch": ["out/state-*"]}),
    ],
    ids=["alone", "after a loop", "named by --watch"],
)
def test_the_library_goes_on_from_its_last(cells, site_packages, name, before, options):
    (site_packages / "by_itself.py").write_text(LIBRARY)
    job = cells.bundle(f"import by_itself\n{before}\nresult = by_itself.train({name!r})", **options)
    assert job.attempt("4") != 0
    assert result_in(job.finish()) == "4"


@pytest.mark.parametrize("place", ["step_{}", "saved"])
def test_the_files_beside_its_weights_come_back_too(cells, site_packages, place):
    weights = "        (path.parent / 'model.bin').write_text('numbers')\n        Path(\"out/.new"
    library = LIBRARY.replace('        Path("out/.new', weights)
    (site_packages / "by_itself.py").write_text(library)
    job = cells.bundle(f"import by_itself\nresult = by_itself.train('{place}/meta.json')")
    assert job.attempt("4") != 0
    assert result_in(job.finish()) == "4"


def test_so_it_does_in_a_script_that_has_a_checkpoint_from_before(folder, site_packages):
    (site_packages / "by_itself.py").write_text(LIBRARY)
    (folder / "train.py").write_text(
        "import by_itself\nfor warm_up in range(2): pass\n"
        "print('RESULT', by_itself.train('checkpoint-{}/state.json'))"
    )
    job = command("python", "train.py", env=["FATE=4", "JUPYTER_PREEMPT_LONG_CALLS=restart"])
    assert result_in(terminal.succeeds(job).logs()) == "4" and "Resuming from" in job.logs()


def test_files_that_a_resumed_loop_writes_again_are_not_kept(cells):
    cell = """
        import os, time
        result = []
        for step in range(6):
            result.append(sorted(name for name in os.listdir() if name.endswith(".ckpt")))
            open(f"model-{step}.ckpt", "w").write("x"); time.sleep(0.3); tick()
        """
    job = cells.bundle(cell, every=2)
    job.attempt("4")
    assert result_in(job.finish()) == cells.plainly(cell) and job.resumed_at == [2]
