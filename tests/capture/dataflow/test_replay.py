"""What cannot or should not be pickled is made again on the worker."""

import re

from rigs.bundles import result_in
from rigs.kernel import submitting

import jupyter_preempt as preempt


def how_sent(kernel, cell, options=""):
    text = kernel.submit(cell, f"--dry-run {options}").text
    rows = text[text.index("  SENT\n") :].splitlines()[1:]
    return {row.split()[0]: re.sub(r" +", " ", row) for row in rows}


def test_dry_run_shows_the_program_and_each_value_and_queues_nothing(kernel):
    kernel.run("import numpy as np, socket", "data = np.zeros(2 ** 18)\nunused = 1")
    kernel.run("def mean(x):\n    return x.mean()", "link = socket.socket()")
    cell = "print(mean(data), link.family)"
    text = kernel.submit(cell, "--dry-run").text
    assert "def mean(x):\n    return x.mean()" in text
    assert cell in text
    rows = how_sent(kernel, cell)
    assert rows["data"] == "data numpy.ndarray 2.0 MB by value"
    assert rows["mean"].endswith("as source")
    assert "by replay" in rows["link"]
    assert "unused" not in text
    assert preempt.jobs() == []


def test_a_handle_is_rebuilt_with_the_values_that_it_was_made_from(kernel):
    kernel.run("import mmap\nsize = 16", "block = mmap.mmap(-1, size)", "block.write(b'hello')")
    kernel.run("size = 99")
    kernel.assert_same("result = len(block), block[:5], size")


def test_replay_draws_the_random_numbers_that_the_kernel_drew(kernel):
    kernel.run("import random, numpy as np", "random.random(); np.random.rand(3)")
    kernel.run("noise = [random.random(), *np.random.rand(2).tolist()]", "random.random()")
    kernel.run("noise.append(random.random())")
    assert "by replay" in how_sent(kernel, "print(noise)", "--replay noise")["noise"]
    kernel.assert_same("result = noise, random.random(), np.random.rand()", "--replay noise")


def test_a_replayed_value_that_differs_stops_the_job(kernel):
    kernel.run("import time\nstamp = [time.time()]")
    error = kernel.refuses(submitting("print('ran', stamp)", "--replay stamp --wait"))
    assert "`stamp` was rebuilt on the worker, but is not what it is in the kernel" in error
    assert "ran" not in preempt.jobs()[0].logs().replace("random", "")


def test_replay_never_repeats_a_training_run(kernel):
    kernel.run(
        "from sklearn.linear_model import Ridge", "model = Ridge()", "model.fit([[0], [1]], [0, 1])"
    )
    error = kernel.refuses(submitting("print(model)", "--replay model"))
    assert "repeat the training in cell 4, line 1" in error


def test_an_advanced_generator_is_refused_with_its_place(kernel):
    kernel.run("\nx = 1\nstream = (i for i in range(5))", "next(stream)")
    error = kernel.refuses(submitting("result = list(stream)"))
    assert "Cannot send `stream` (cell 2, line 2)" in error
    assert "--replay stream" in error
    assert (
        result_in(kernel.finish("result = list(stream)", "--replay stream").logs())
        == "[0, 1, 2, 3, 4]"
    )


def test_a_fresh_generator_is_replayed_and_resumes(kernel):
    kernel.run("def squares(n):\n    for i in range(n): yield i * i", "stream = squares(4)")
    kernel.assert_same("result = []\nfor x in stream:\n    tick(); result.append(x)", fate="1n 1n")


def test_what_depends_on_the_machine_is_worked_out_on_the_worker(new_kernel):
    kernel = new_kernel(env={"WIDTH": "2"})
    kernel.run("import os, random", "width = int(os.environ.get('WIDTH', 1))")
    kernel.run("import numpy as np\ngrid = np.random.rand(width)")
    kernel.assert_same("result = width, grid.tolist()")
    job = kernel.finish("result = width, len(grid)", "--env WIDTH=5")
    assert result_in(job.logs()) == "(5, 5)"
    assert "because os.environ.get('WIDTH', 1) does" in job.status()["warnings"][0]
    job = kernel.finish("result = width", "--env WIDTH=5 --send width")
    assert result_in(job.logs()) == "2"


def test_a_setup_cell_runs_on_the_worker_alone(kernel, folder):
    kernel.run("import random\nrandom.seed(4)\nsize = 3")
    setup = (
        "model = [random.random() for _ in range(size)]\ndef grow(): model.append(random.random())"
    )
    kernel.run(f"%%preempt_setup\n{setup}")
    assert kernel.value("'model' in globals()") is False
    cell = "for i in range(3):\n    tick(); grow()\nresult = model"
    job = kernel.finish(cell, fate="1n 1n")
    kernel.run(setup, cell)
    assert result_in(job.logs()) == repr(kernel.value("result"))


def test_a_large_value_that_the_worker_can_read_is_not_sent(kernel):
    kernel.run(
        "import numpy as np\nnp.save('big.npy', np.arange(2.0 ** 20))",
        "data = np.load('big.npy').astype('complex')",
    )
    assert "by replay" in how_sent(kernel, "print(data.sum())", "--max-bundle 12M")["data"]
    kernel.assert_same("result = data.sum()", "--max-bundle 12M")


def test_a_bundle_over_the_limit_is_refused_naming_its_largest_values(kernel):
    kernel.run("import numpy as np\nhuge, small = np.zeros(3 << 27), np.zeros(1 << 17)")
    error = kernel.refuses(submitting("print(huge, small)"))
    assert "over the limit of 2.0 GB" in error
    assert "`huge` (3.0 GB), `small` (1.0 MB)" in error
    assert "--max-bundle" in error
    assert preempt.jobs() == []


def test_a_default_is_replayed_where_its_override_was_not_taken(kernel):
    kernel.run("import mmap\nlarge = False", "block = mmap.mmap(-1, 16)")
    kernel.run("if large:\n    block = mmap.mmap(-1, 99)")
    kernel.assert_same("result = len(block)")
