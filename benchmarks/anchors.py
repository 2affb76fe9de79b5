"""What a data set of Python objects costs inside a library's loop, beside `pickle.dumps` of it."""

import importlib
import itertools
import pickle
import sys
import time

from jupyter_preempt.runner.state.inplace_restore import Anchor
from jupyter_preempt.runner.state.packing import Packer, Packing
from jupyter_preempt.runner.system.usage import peak_memory

ROWS = {
    "text": lambda n: f"row {n}",
    "tuples": lambda n: (f"row {n}", n),
    "dicts": lambda n: {"text": f"row {n}", "label": n, "weight": 1.0},
    "tensors": lambda n: importlib.import_module("torch").full((5,), n),
}


def main(kind: str, count: int) -> None:
    rows = [ROWS[kind](n) for n in range(count)]
    marks, memory = [time.process_time()], peak_memory()
    anchor = Anchor({"rows": rows}, lambda function: False, ())
    marks.append(time.process_time())
    grown = peak_memory() - memory
    changes = anchor.changes(lambda value, name: False)
    Packer(Packing({}, anchored=anchor.paths)).add(changes).parts()
    marks.append(time.process_time())
    pickle.dumps(rows)
    marks.append(time.process_time())
    once, each, peer = (later - earlier for earlier, later in itertools.pairwise(marks))
    print(f"Once {once:.2f} s and {grown >> 20} MB, each {each:.2f} s, pickle {peer:.2f} s")


if __name__ == "__main__":
    main(sys.argv[1], int(sys.argv[2]))
