"""The start of each script that `programs.program_source` makes. It has to run on Python 3.6."""

import sys
from types import ModuleType
from typing import List, Tuple


def register(name: str) -> ModuleType:
    """An empty module of this name, inside its packages."""
    if name not in sys.modules:
        module = sys.modules[name] = ModuleType(name)
        package, _, last = name.rpartition(".")
        module.__package__ = package
        if package:
            setattr(register(package), last, module)
    return sys.modules[name]


def run(sources: List[Tuple[str, str]]) -> None:
    """Load these modules from their sources, and the last of them as `__main__`."""
    program = sources[-1][0]
    for name, source in sources:
        module = register(name)
        if name == program:
            module.__name__ = "__main__"
        exec(compile(source, name.replace(".", "/") + ".py", "exec"), vars(module))
