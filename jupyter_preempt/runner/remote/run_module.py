"""python -c THIS RUNTIME MODULE ...: runs a module from a copy of the runner.

The check of a command's GPU runs this in the command's own Python, which may be 3.8.
"""

import runpy
import sys

if __name__ == "__main__":
    runtime, module = sys.argv.pop(1), sys.argv.pop(1)
    # A pod that was set up under format 1 has the folder `runtime` in place of `runtime.zip`.
    copies = [runtime, runtime[: -len(".zip")]] if runtime.endswith(".zip") else [runtime]
    sys.path[:] = [*copies, *filter(None, sys.path)]
    runpy.run_module(module, run_name="__main__")
