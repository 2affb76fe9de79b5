"""Finds whose server listens on a port of this machine, which other jobs and users may share."""

from __future__ import annotations

import enum
import os

from ...formats.run_variables import BESIDE, RUN
from ..system import proc


class Owner(enum.Enum):
    """Whose a port is. Each value completes "It is in use by"."""

    NOBODY = "nobody"
    THIS_JOB = "this job"
    NO_JOB = "a program outside the job"  # The user's own, or the system's.
    ANOTHER_JOB = "another job"
    ANOTHER_USER = "another user"


def _job_of(pid: int) -> str | None:
    """A process that has renamed itself has no variables to show, but its parent may."""
    while status := proc.stat(pid):
        variables = proc.environment(pid)
        if folder := variables.get(RUN) or variables.get(BESIDE):
            return os.path.basename(folder)
        pid = status.parent
    return None


class PortOwners:
    """Tells one job's servers from others, by the variables that its processes have."""

    def __init__(self, job: str) -> None:
        self._job = job
        self._known: dict[int, Owner] = {}  # By a socket's inode.

    def _owner(self, socket: proc.TcpSocket) -> Owner:
        if socket.inode not in self._known:
            jobs = {_job_of(pid) for pid in proc.holders_of(socket.inode)} - {None}
            if self._job in jobs:
                owner = Owner.THIS_JOB
            elif socket.user not in (0, os.getuid()):
                owner = Owner.ANOTHER_USER
            else:
                owner = Owner.ANOTHER_JOB if jobs else Owner.NO_JOB
            self._known[socket.inode] = owner
        return self._known[socket.inode]

    def of(self, port: int) -> Owner:
        """If several listen on it, at different addresses, the one that is least this job's."""
        owners = {self._owner(socket) for socket in proc.listeners() if socket.port == port}
        return next((owner for owner in reversed(Owner) if owner in owners), Owner.NOBODY)

    def first_of_group(self, leader: int, ports: range) -> int | None:
        """The lowest of these ports on which a process of this group listens."""
        for socket in sorted(s for s in proc.listeners() if s.port in ports):
            if any(
                (status := proc.stat(pid)) and status.group == leader
                for pid in proc.holders_of(socket.inode)
            ):
                return socket.port
        return None
