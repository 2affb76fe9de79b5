"""Uploads each new checkpoint from the pod to its bucket. If that is slow, the newest goes first."""

from __future__ import annotations

import json
import os
import sys
import time
from pathlib import Path

from ...formats.atomic_files import replacing
from ...formats.checkpoints import newest_first, parse_manifest
from ...formats.json_files import read_json
from ...formats.launch_events import UploadFailed, Uploading
from ...formats.pieces import DamagedError, file_digest
from ...formats.run_settings import RunSettings
from ..remote.transfer_server import REPORT
from .bucket import PART, Bucket, in_parallel, order_of_reports
from .folder import PodFolder

_REPORTS_EVERY = 60.0
ONLY_WAY_HOME = "only-way-home"  # A file in `pod/`: the client hears of the job by no other way.
_REPORT_RATE = 50e3  # Bytes a second that prompt reports may take, since clouds charge for them.


class BucketUploader:
    """Uploads checkpoints and reports until the job has ended and the bucket has everything."""

    def __init__(self, pod: PodFolder) -> None:
        self._pod = pod
        self._plan = pod.plan()
        self._own = str(self._plan.number)
        self._steps: dict[str, bytes] = {}
        self._sizes: dict[str, int] = {}
        self._reported = self._news_at = 0.0
        self._report_bytes = 0
        self._attempts: list[int] = []
        self._bucket: Bucket | None = None
        self._variables: dict[str, str] = {}

    def _connect(self) -> Bucket:
        """The bucket, with the key that the client has sent last."""
        variables = read_json(Path(self._plan.secrets))["storage"]
        if self._bucket is None or variables != self._variables:
            os.environ.update(variables)
            self._bucket, self._variables = Bucket(str(self._plan.storage)), variables
        return self._bucket

    def run(self) -> None:
        pod, pause = self._pod, 1.0
        stored = json.loads(pod.stored.read_text())["name"] if pod.stored.exists() else None
        while True:
            ended, newest = pod.ended(), pod.newest()
            try:
                if newest and newest != stored:
                    stored = newest if self._deliver(self._connect(), newest) else stored
                elif ended or time.monotonic() - self._reported > self._between_reports():
                    self._send_reports(self._connect())
                    if ended:
                        return pod.delivered.touch()
                pause = 1.0
            except Exception as error:  # Each kind of storage has errors of its own.
                pod.note(UploadFailed(text=f"{type(error).__name__}: {error}"))
                time.sleep(pause := min(2 * pause, 60))
            time.sleep(0.05)

    def _between_reports(self) -> float:
        """Where a user is waiting for them, they come soon after an attempt has begun."""
        if not (self._pod.path / ONLY_WAY_HOME).exists():
            return _REPORTS_EVERY
        if (attempts := self._pod.layout.attempt_numbers()) != self._attempts:
            self._attempts, self._news_at = attempts, time.monotonic()
        prompt = min(15.0, 1 + (time.monotonic() - self._news_at) / 20)
        return min(_REPORTS_EVERY, max(prompt, self._report_bytes / _REPORT_RATE))

    def _deliver(self, bucket: Bucket, name: str) -> bool:
        try:
            outbox = self._pod.pin(name, "bucket")
        except (FileNotFoundError, DamagedError):
            if self._pod.newest() == name:
                raise
            return False
        text = (outbox / f"{name}.json").read_bytes()
        there = bucket.sizes(f"{self._own}/pieces")
        sizes = {
            digest: (outbox / digest).stat().st_size for digest in parse_manifest(text).digests()
        }
        missing = {digest: size for digest, size in sizes.items() if there.get(digest) != size}
        left, began = dict(missing), time.monotonic()
        self._pod.note(Uploading(bytes=sum(left.values())))

        def send(digest: str) -> None:
            if file_digest(outbox / digest) != digest:
                raise DamagedError(f"piece {digest[:12]} is damaged")
            bucket.put(f"{self._own}/pieces/{digest}", (outbox / digest).read_bytes())
            if left.pop(digest) > 1 << 20:
                rest = sum(list(left.values()))
                self._pod.note(
                    Uploading(
                        bytes=rest, rate=(sum(missing.values()) - rest) / (time.monotonic() - began)
                    )
                )

        in_parallel(send, missing)
        self._send_reports(bucket)
        bucket.put(f"{self._own}/checkpoints/{name}.json", text)
        with replacing(self._pod.stored) as file:
            file.write(json.dumps({"name": name, "manifest": text.decode()}).encode())
        self._pod.note(Uploading(bytes=0, done=True))
        self._prune(bucket)
        return True

    def _send_reports(self, bucket: Bucket) -> None:
        root, self._report_bytes = self._pod.layout.root, 0
        paths = (*root.glob("attempts/*/*"), *root.glob("launches/*"))
        names = filter(REPORT.fullmatch, (str(path.relative_to(root)) for path in paths))
        # Measured last to first and sent first to last, so that no report is ahead of an earlier one.
        backwards = sorted(names, key=order_of_reports, reverse=True)
        for name, size in reversed([(n, (root / n).stat().st_size) for n in backwards]):
            path = root / name
            if path.name == "step":  # It is written in place, and the others only grow.
                if self._steps.get(name) != (step := path.read_bytes()):
                    bucket.put(f"{self._own}/{name}", step)
                    self._steps[name] = step
            elif self._sizes.get(name) != size:
                stored = self._sizes.get(name, 0)
                self._sizes[name] = bucket.put_growing(f"{self._own}/{name}", path, stored, size)
                self._report_bytes += self._sizes[name] - stored + stored % PART
        self._reported = time.monotonic()

    def _prune(self, bucket: Bucket) -> None:
        """Manifests go before their pieces. Later machines' folders are never touched."""
        keys, own = bucket.sizes(), f"{self._own}/checkpoints/"
        names = newest_first(key[len(own) : -5] for key in keys if key.startswith(own))
        kept = [
            f"{own}{name}.json"
            for name in names[: RunSettings.read(self._pod.layout.settings).keep]
        ]
        used = {
            f"{self._own}/pieces/{d}"
            for key in kept
            for d in parse_manifest(bucket.get(key)).digests()
        }
        ours = [
            key
            for key in keys
            if key.split("/")[0].isdecimal() and int(key.split("/")[0]) <= self._plan.number
        ]
        bucket.remove(key for key in ours if "/checkpoints/" in key and key not in kept)
        bucket.remove(key for key in ours if "/pieces/" in key and key not in used)


if __name__ == "__main__":
    BucketUploader(PodFolder(Path(sys.argv[1]))).run()
