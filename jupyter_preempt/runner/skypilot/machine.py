"""What the boot and the mailbox share on a machine."""

from __future__ import annotations

import signal

from ...formats.atomic_files import replacing
from ..pod.folder import PodFolder, Role


class MachineFiles:
    """The files through which they tell each other how things stand."""

    def __init__(self, pod: PodFolder) -> None:
        # Written when the bucket has taken a report. It has what earlier machines have cost.
        self.contact = pod.path / "contact"
        self.over = pod.path / "over"  # Holds why the machine leaves.


def stop(pod: PodFolder, why: str, at_once: bool = False) -> None:
    """End the attempt, and start no other. The first reason stands."""
    if not pod.stop.exists():
        with replacing(pod.stop) as file:
            file.write(why.encode())
    pod.signal(Role.ATTEMPT, signal.SIGKILL if at_once else signal.SIGTERM)
