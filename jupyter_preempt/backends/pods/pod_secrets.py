"""Keeps a job's secrets on its machine, in /tmp and never on a volume, and renews its bucket's key."""

from __future__ import annotations

import contextlib
import json
import shlex

from ...formats.errors import PreemptError
from ...formats.json_files import FORMAT
from ...model.records import Site
from ...sync.bucket_access import BucketAccess
from ...sync.progress import TransferProgress
from ...transport import RefusedError, Transport
from ..base import Target

# The job's folder has only a link, which leads nowhere once the machine has gone.
_FIND = 'link={link}; file=$(readlink "$link"); folder=${{file%/*}}\n'
_WRITE = """set -e; umask 077; mkdir -p "${link%/*}"
[ -O "$folder" ] || { folder=$(mktemp -d /tmp/jupyter-preempt-XXXXXXXX); file=$folder/secrets.json; }
cat > "$file.new"; mv "$file.new" "$file"; ln -sfn "$file" "$link"
"""
_REMOVE = 'rm -f "$link"; [ ! -O "$folder" ] || { rm -f "$file"; rmdir "$folder"; }'


def _script(site: Site, job_id: str, lines: str) -> str:
    return _FIND.format(link=shlex.quote(site.secrets(job_id))) + lines


def remove(transport: Transport, site: Site, job_id: str) -> None:
    """Delete a job's secrets from a machine."""
    transport.run(_script(site, job_id, _REMOVE), silence=15)


class PodSecrets:
    """The secrets of one job on one machine."""

    def __init__(self, target: Target, progress: TransferProgress) -> None:
        self._target = target
        self._progress = progress
        self._access: BucketAccess | None = None
        self._is_sent = False

    def access(self) -> BucketAccess:
        """The pod's access to its buckets. Raises if there is none and none can be had."""
        if self._access is None or self._access.is_due:
            job, self._is_sent = self._target.job, False
            self._access = self._target.client.bucket_access(job.spec, job.worker.storage)
        return self._access

    def send(self, transport: Transport, site: Site) -> None:
        """Write them, with a fresh key."""
        self._write(transport, site, self.access())

    def renew(self, transport: Transport, site: Site) -> None:
        """Replace a key that has aged. Where no new one can be had, the pod keeps the old one."""
        try:
            access = self.access()
        except PreemptError as error:
            self._progress.show(bucket=f"The pod's key for its bucket is not renewed. {error}")
            return
        if not self._is_sent:
            self._write(transport, site, access)

    def restore(self, transport: Transport, site: Site) -> None:
        """Write them again if the machine has started anew, and so has lost them."""
        if transport.run(_script(site, self._target.job.id, '[ -e "$link" ]'), silence=15).status:
            access = BucketAccess()  # With no key, checkpoints come to this machine.
            with contextlib.suppress(PreemptError):
                access = self.access()
            self._write(transport, site, access)

    def _write(self, transport: Transport, site: Site, access: BucketAccess) -> None:
        content = {"format": FORMAT, "secrets": self._target.secrets, "storage": access.variables}
        script = _script(site, self._target.job.id, _WRITE)
        done = transport.run(script, [json.dumps(content).encode()], silence=15)
        if done.status:
            raise RefusedError(f"Cannot write to /tmp on {transport.name}: {done.err[-300:]}")
        self._is_sent = access is self._access
