"""Trades the user's S3 credentials for short-lived ones that reach only some folders.

It runs as a program in the job's environment, where botocore finds the user's in its usual ways.
"""

from __future__ import annotations

import contextlib
import json
import re
import sys
import uuid
from collections.abc import Iterator
from typing import Any

import botocore.session
from botocore.exceptions import BotoCoreError, ClientError, ConnectionError, HTTPClientError

_HOUR = 3600
_WRITING = ["s3:PutObject", "s3:DeleteObject", "s3:AbortMultipartUpload"]


def _parts(url: str) -> tuple[str, str]:
    bucket, _, folder = url.partition("://")[2].partition("/")
    return bucket, folder.strip("/")


def policy(write: list[str], read: list[str], partition: str, is_amazons: bool) -> str:
    """A session policy that allows nothing outside these URLs."""
    statements: list[dict[str, Any]] = []
    for url in (*write, *read):
        bucket, folder = _parts(url)
        folder = re.sub(r"[*?$]", r"${\g<0>}", folder)
        keys, arn = [folder, f"{folder}/*"] if folder else ["*"], f"arn:{partition}:s3:::{bucket}"
        statements += [
            {
                "Action": ["s3:GetObject", *(_WRITING if url in write else ())],
                "Resource": [f"{arn}/{key}" for key in keys],
            },
            {
                "Action": ["s3:ListBucket"],
                "Resource": [arn],
                "Condition": {"StringLike": {"s3:prefix": keys}},
            },
        ]
    if is_amazons:  # For a bucket that is encrypted with a key of the user's.
        statements.append(
            {
                "Action": ["kms:Decrypt", "kms:GenerateDataKey"],
                "Resource": ["*"],
                "Condition": {"StringLike": {"kms:ViaService": "s3.*"}},
            }
        )
    allowed = [{"Effect": "Allow", **statement} for statement in statements]
    return json.dumps({"Version": "2012-10-17", "Statement": allowed}, separators=(",", ":"))


def _calls(name: str, role: str | None, is_amazons: bool) -> Iterator[tuple[str, dict[str, Any]]]:
    """The calls to try, those whose keys last longest first."""
    if is_amazons and not role:
        yield "get_federation_token", {"Name": name, "DurationSeconds": 36 * _HOUR}
        return
    role = role or "arn:aws:iam::000000000000:role/own"  # MinIO narrows the caller's own rights.
    for hours in (12, 4, 1) if is_amazons else (7 * 24, 12, 1):
        asked = {"RoleArn": role, "RoleSessionName": name, "DurationSeconds": hours * _HOUR}
        yield "assume_role", asked


def issue(name: str, write: list[str], read: list[str], role: str | None) -> dict[str, Any]:
    """The variables that a pod needs, and when they expire."""
    session = botocore.session.get_session()
    own = session.create_client("s3")
    endpoint, region = own.meta.endpoint_url, own.meta.region_name or "us-east-1"
    is_amazons = bool(re.search(r"\.amazonaws\.com(\.cn)?/?$", endpoint))
    config = session.get_scoped_config()
    own_role = None if role else config.get("role_arn")
    if own_role and config.get("source_profile"):  # A role that assumes itself gets one hour.
        session = botocore.session.Session(profile=config["source_profile"])
    where = {"region_name": "us-east-1" if region == "aws-global" else region}
    where |= {} if is_amazons else {"endpoint_url": endpoint}
    sts = session.create_client("sts", **where)
    allowed, refusal = policy(write, read, own.meta.partition, is_amazons), None
    for call, asked in _calls(name, role or own_role, is_amazons):
        try:
            keys = getattr(sts, call)(Policy=allowed, **asked)["Credentials"]
            break
        except ClientError as error:
            refusal = error
    else:
        raise PermissionError(refusal)
    secrets = {
        "aws_access_key_id": keys["AccessKeyId"],
        "aws_secret_access_key": keys["SecretAccessKey"],
        "aws_session_token": keys["SessionToken"],
    }
    for url in write:
        _refuse_if_too_wide(session.create_client("s3", **where, **secrets), url)
    variables = {key.upper(): value for key, value in secrets.items()}
    variables["AWS_DEFAULT_REGION"] = where["region_name"]
    variables |= {} if is_amazons else {"AWS_ENDPOINT_URL": endpoint}
    return {"variables": variables, "expires": keys["Expiration"].timestamp()}


def _refuse_if_too_wide(scoped: Any, url: str) -> None:
    """Some stores accept a session policy and ignore it."""
    bucket, folder = _parts(url)
    beside = {"Bucket": bucket, "Key": f"{folder}-{uuid.uuid4().hex}"}
    with contextlib.suppress(ClientError):
        scoped.put_object(**beside, Body=b"")
        with contextlib.suppress(ClientError):
            scoped.delete_object(**beside)
        raise PermissionError("the store's short-lived keys are not limited to one folder")


if __name__ == "__main__":
    try:
        print(json.dumps(issue(**json.load(sys.stdin))))
    except (ConnectionError, HTTPClientError) as failure:
        sys.exit(f"NoAnswer: {failure}")
    except (BotoCoreError, ClientError, PermissionError, KeyError) as failure:
        sys.exit(str(failure))
