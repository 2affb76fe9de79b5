"""Checks which credentials SkyPilot has given this machine, before the job's code could use them.

The submit cannot see the keys on a team's server, or those that a controller has kept.
"""

from __future__ import annotations

import re
from pathlib import Path

from ...formats.bucket_mail import Terms
from ...formats.errors import PreemptError
from ...formats.key_files import owner_of

# SkyPilot's description of the machine. It is YAML in block style, with no library here to read it.
_CLUSTER_FILE = "~/.sky/sky_ray.yml"
_COPIES = re.compile(r"^file_mounts:\n((?: .*\n)+)", re.MULTILINE)
_COPY = re.compile(r"^  (?:\? )?'?([~/][^:'\n]*)", re.MULTILINE)
_AWS_PROFILE = re.compile(r"^ +IamInstanceProfile:\n +Name: '?(.*?)'?$", re.MULTILINE)
# Its own program, and the SSH key that it sends with any other key.
_NOT_A_CLOUDS = (_CLUSTER_FILE, "~/.sky/wheels/", "~/.ssh/sky-cluster-key")


def _copied(description: str) -> list[str]:
    section = _COPIES.search(description)
    paths = _COPY.findall(section[1]) if section else []
    if _CLUSTER_FILE not in paths:
        raise PreemptError(
            f"{_CLUSTER_FILE} does not say which credentials this machine has, so the job does not "
            "start. Check that SkyPilot's server is release 0.14, and that `setup` keeps $HOME."
        )
    return [path for path in paths if not path.startswith(_NOT_A_CLOUDS)]


def check(terms: Terms) -> None:
    """Raises if the machine has a key or a role that the job's profile does not allow."""
    file = Path(_CLUSTER_FILE).expanduser()
    description = file.read_text() if file.exists() else ""
    found = [(owner_of(path), path) for path in _copied(description)]
    profile = _AWS_PROFILE.search(description)
    if terms.aws_profile not in (None, profile and profile[1]):
        found.append(("aws", f"the role {profile[1]}" if profile else "its default role"))
    if extra := {what: name for name, what in found if name not in terms.allowed_keys}:
        raise PreemptError(
            f"SkyPilot has given this machine {' and '.join(extra)}, so the job does not "
            "start. That comes from its server or its controller. Take it away there, or add "
            f"{', '.join(sorted(set(extra.values())))} to the profile's `machine-credentials`."
        )
