"""What a pod is given to reach the job's buckets. That is never the user's own credentials."""

from __future__ import annotations

import json
import shlex
import sys
import time
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path

from ..model.sources import Source, is_bucket
from ..model.spec import Spec
from ..model.units import format_duration
from ..transport import NoAnswerError, RefusedError, Transport

SET_ASIDE = "PREEMPT_POD_"  # A variable with this prefix reaches the pod without it.
OF_THE_MACHINE = "machine"  # As `storage-role`: the pod has credentials of its own.
# These say where a store is, or how to talk to it, and open nothing.
_SETTINGS = (
    *("AWS_ENDPOINT_URL", "AWS_ENDPOINT_URL_S3", "AWS_REGION", "AWS_DEFAULT_REGION"),
    *("AWS_REQUEST_CHECKSUM_CALCULATION", "AWS_RESPONSE_CHECKSUM_VALIDATION"),
    *("AWS_EC2_METADATA_DISABLED", "AZURE_STORAGE_ACCOUNT_NAME"),
    *("FSSPEC_S3_ENDPOINT_URL", "FSSPEC_S3_ANON"),
    *("STORAGE_EMULATOR_HOST", "NO_GCE_CHECK", "GCSFS_EXPERIMENTAL_ZB_HNS_SUPPORT"),
)
_GOOGLE_KEY = "GOOGLE_APPLICATION_CREDENTIALS"
_GOOGLE = (
    "Make a service account that may use only that bucket, and name its key file in "
    f"{SET_ASIDE}{_GOOGLE_KEY}."
)
_AZURE = f"Make a SAS token for that container, and put it in {SET_ASIDE}AZURE_STORAGE_SAS_TOKEN."
# Where no key for one job's folder can be made that lasts for long enough.
_KEYS_TO_SET_ASIDE = {"gs": _GOOGLE, "gcs": _GOOGLE, "az": _AZURE, "abfs": _AZURE, "abfss": _AZURE}
RENEWED = (
    "The pod gets a key for the job's folder in the bucket alone. It is renewed while this "
    "machine is awake, and lasts for {lasts}. After that no checkpoint becomes safe."
)
ADVICE = (
    f"Set a key aside for pods in variables that begin with {SET_ASIDE}, such as "
    f"{SET_ASIDE}AWS_ACCESS_KEY_ID, or give the profile a `storage-role`."
)


@dataclass(frozen=True)
class BucketAccess:
    """Environment variables for a pod, and the times between which their keys hold."""

    variables: dict[str, str] = field(default_factory=dict)
    issued: float = 0.0
    expires: float | None = None

    @property
    def is_due(self) -> bool:
        """Whether to renew it. That is done early, since this machine may sleep at any time."""
        lasts = (self.expires or 0) - self.issued
        return self.expires is not None and time.time() > self.issued + min(lasts / 10, 3600)

    def note(self, text: str = RENEWED) -> list[str]:
        """Say how long it lasts, in the place of `{lasts}`."""
        if self.expires is None:
            return []
        return [text.format(lasts=format_duration(round((self.expires - self.issued) / 600) * 600))]


def access_for(
    spec: Spec,
    url: str | None,
    here: Transport,
    environment: Mapping[str, str],
    shared: str | None = None,
) -> BucketAccess:
    """The access to `url`, which is the job's folder in its bucket, and to the job's `--data`.

    `shared` is another folder that it may read.
    """
    sources = [origin for text in spec.data if is_bucket(origin := Source.parse(text).origin)]
    if not (url or sources):
        return BucketAccess()
    settings = {name: environment[name] for name in _SETTINGS if name in environment}
    set_aside = {
        name.removeprefix(SET_ASIDE): value
        for name, value in environment.items()
        if name.startswith(SET_ASIDE)
    }
    if _GOOGLE_KEY in set_aside:
        set_aside["FSSPEC_GS"] = _google_key(set_aside.pop(_GOOGLE_KEY))
    advice = _KEYS_TO_SET_ASIDE.get((url or "").partition("://")[0])
    if advice and not (set_aside or spec.storage_role == OF_THE_MACHINE):
        raise RefusedError(
            f"A pod never gets your own credentials for {spec.storage}. {advice} Or give the "
            f'profile storage-role = "{OF_THE_MACHINE}", if its machines have access of their own.'
        )
    write, read = ([u for u in urls if u and _is_s3(u)] for urls in ([url], [*sources, shared]))
    needs_none = spec.storage_role == OF_THE_MACHINE or "FSSPEC_S3_ANON" in settings
    if set_aside or needs_none or not (write or read):
        return BucketAccess({**settings, **set_aside})
    request = {"name": "jupyter-preempt", "write": write, "read": read, "role": spec.storage_role}
    script = f"exec {shlex.join([sys.executable, '-m', f'{__package__}.scoped_keys'])}"
    if endpoint := settings.get("FSSPEC_S3_ENDPOINT_URL"):
        script = f"export AWS_ENDPOINT_URL={shlex.quote(endpoint)}; {script}"
    issued, done = time.time(), here.run(script, [json.dumps(request).encode()], silence=None)
    if done.status:
        said = (done.err.splitlines() or ["it was cut off"])[-1].rstrip(".")
        start = f"Cannot use {spec.storage or sources[0]}"
        if said.startswith("NoAnswer: "):
            raise NoAnswerError(f"{start}: {said.removeprefix('NoAnswer: ')}.")
        raise RefusedError(
            f"{start}, since no key for the job alone could be made: {said}. Check that you are "
            f"logged in. If you are: {ADVICE}"
        )
    answer = json.loads(done.out)
    return BucketAccess({**settings, **answer["variables"]}, issued, answer["expires"])


def _google_key(path: str) -> str:
    """A key file is of no use to a pod, so its content goes as gcsfs's own setting."""
    start = f"{SET_ASIDE}{_GOOGLE_KEY} names {path}"
    try:
        key = json.loads(Path(path).expanduser().read_bytes())
    except (OSError, ValueError) as error:
        raise RefusedError(f"{start}, which cannot be read: {error}. {_GOOGLE}") from None
    if not isinstance(key, dict) or key.get("type") != "service_account":
        raise RefusedError(f"{start}, which is not a service account's key. {_GOOGLE}")
    return json.dumps({"token": key})


def _is_s3(url: str) -> bool:
    return url.startswith(("s3://", "s3a://"))
