"""python -c THIS RUNTIME MODULE ...: runs a module from a copy of the runner."""

import runpy
import sys

if __name__ == "__main__":
    runtime, module = sys.argv.pop(1), sys.argv.pop(1)
    # A pod that was set up under format 1 has the folder `runtime` in place of `runtime.zip`.
    copies = [runtime, runtime.removesuffix(".zip")]
    sys.path[:] = [*copies, *filter(None, sys.path)]
    runpy.run_module(module, run_name="__main__")
