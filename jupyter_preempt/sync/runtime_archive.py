"""The zip archive in which this release's runner is sent to a worker.

Python imports from an archive without writing bytecode beside it. That matters on a full disk, where
some versions of Python cache half of a module and then fail at each import of it.
"""

from __future__ import annotations

import functools
import importlib.machinery
import importlib.util
import io
import marshal
import zipfile
from pathlib import Path

_PACKAGE = Path(__file__).resolve().parents[1]
_PARTS = (
    "__init__.py",
    "formats/*.py",
    "runner/**/*.py",
    # A Kubernetes pod builds its environment by itself.
    *(f"environments/{name}.py" for name in ("__init__", "builder", "cuda", "installers")),
    "environments/torch_install.py",
)
# The flags of a `.pyc` that is used as it is (PEP 552).
_UNCHECKED_HASH = (1).to_bytes(4, "little")


def _bytecode(path: Path, source: bytes) -> bytes:
    """The content of a `.pyc` file, from this interpreter's own cache where that has it."""
    code = importlib.machinery.SourceFileLoader(path.stem, str(path)).get_code(path.stem)
    header = importlib.util.MAGIC_NUMBER + _UNCHECKED_HASH + importlib.util.source_hash(source)
    return header + marshal.dumps(code)


@functools.cache
def runtime_archive(with_bytecode: bool = True) -> bytes:
    """The runner's sources, and their bytecode for a worker with this version of Python.

    Another version passes over the bytecode and compiles the sources.
    """
    archive = io.BytesIO()
    level = 1 if with_bytecode else 9
    with zipfile.ZipFile(archive, "w") as files:
        for path in sorted(path for part in _PARTS for path in _PACKAGE.glob(part)):
            name, source = path.relative_to(_PACKAGE.parent).as_posix(), path.read_bytes()
            contents = {name: source}
            if with_bytecode:
                contents[f"{name}c"] = _bytecode(path, source)
            for member, data in contents.items():
                files.writestr(zipfile.ZipInfo(member), data, zipfile.ZIP_DEFLATED, level)
    return archive.getvalue()
