"""A job whose supervisor is dead. Only its files are read, since any command would start another."""

import time
from pathlib import Path

from rigs import confine
from rigs.jobs import folder_of, shut_the_laptop
from rigs.waiting import until

from jupyter_preempt.formats.attempt_report import read_attempts
from jupyter_preempt.formats.run_layout import RunLayout
from jupyter_preempt.store.jobs import Store
from jupyter_preempt.store.leases import Lease


class Unwatched:
    def __init__(self, job, cluster):
        self.job, self._cluster, self._store = job, cluster, Store()
        until(lambda: (launch := self._store.read(job.id).launch) and launch.handle)
        shut_the_laptop()
        site = self._store.read(job.id).worker.site
        self._layout = RunLayout(Path(site.folder(job.id))) if site else folder_of(job).layout

    @property
    def attempts(self):
        return read_attempts(self._layout)

    def _story(self):
        logs = [path.read_text() for path in self._layout.root.glob("launches/*.[lj]*")]
        return "\n".join([*map(str, self.attempts), *logs, *self._cluster.queue("%A %T %r")])

    def reaches(self, step=5, attempt=1, timeout=90):
        """That attempt has taken this many steps, and its successor is waiting. Returns its Slurm id."""

        def there():
            found = self.attempts[attempt - 1 : attempt]
            if found and (found[0].step or 0) - (found[0].resumed_at or 0) >= step:
                job = found[0].worker.split(".")[0]
                return "Requeue=0" in self._cluster.run("scontrol", "show", "job", job) and job

        return until(there, timeout, self._story)

    def leaves_the_queue(self):
        """Returns how its attempts ended."""
        until(lambda: not self._cluster.queue(), 120, self._story)
        if confine.is_in_the_guest():
            time.sleep(6)  # Until NFS has forgotten what it has seen of the job's folder.
        assert not Lease(self._store).holder()
        return [attempt.exit for attempt in self.attempts]
