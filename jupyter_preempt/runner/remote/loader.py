"""Runs a module of this package on a machine where the package is not installed.

This file is the argument of `python -c`. The next argument is a JSON list of names and sources: each
module after those that it imports, and the program last. It has to run on Python 3.6.
"""

import json
import sys
from types import ModuleType


def register(name: str) -> ModuleType:
    """An empty module of this name, inside its packages."""
    if name not in sys.modules:
        module = sys.modules[name] = ModuleType(name)
        package, _, last = name.rpartition(".")
        module.__package__ = package
        if package:
            setattr(register(package), last, module)
    return sys.modules[name]


def main() -> None:
    modules = json.loads(sys.argv.pop(1))
    program = modules[-1][0]
    for name, source in modules:
        module = register(name)
        if name == program:
            module.__name__ = "__main__"
        exec(compile(source, name.replace(".", "/") + ".py", "exec"), vars(module))


if __name__ == "__main__":
    main()
