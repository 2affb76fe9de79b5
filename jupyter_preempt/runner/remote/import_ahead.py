"""python -c THIS REQUIREMENTS: imports the frameworks among them, and so reads them from the disk.

It runs while a new machine waits for its checkpoint, so that the job's own imports are quick.
"""

import contextlib
import importlib
import os
import re
import sys

if __name__ == "__main__":
    os.nice(19)
    for name in ("numpy", "torch", "jax", "tensorflow", "transformers"):
        if re.search(rf"^{name}\b(?![-.])", sys.argv[1], re.MULTILINE):
            with contextlib.suppress(Exception):  # The job reports that itself.
                importlib.import_module(name)
