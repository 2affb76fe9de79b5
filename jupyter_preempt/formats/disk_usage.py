"""How much space job folders take. The members of a sweep share files through hard links."""

import os
from typing import Dict


def unshared_bytes(*folders: str) -> int:
    """The bytes that removing these folders frees. A file with a link outside them frees none."""
    links: Dict[int, int] = {}
    freed = 0
    for parent, _, names in (entry for folder in folders for entry in os.walk(folder)):
        for name in names:
            status = os.lstat(os.path.join(parent, name))
            links[status.st_ino] = links.get(status.st_ino, 0) + 1
            if links[status.st_ino] == status.st_nlink:
                freed += status.st_size
    return freed
