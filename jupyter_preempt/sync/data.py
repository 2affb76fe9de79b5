"""Puts a large input where a site's workers can read it, once for all jobs."""

from __future__ import annotations

import posixpath
from collections.abc import Callable
from pathlib import Path
from urllib.parse import urlsplit

from ..formats.inputs import files_under, short_digest
from ..model.units import format_size
from ..transport import RefusedError
from .transfer_client import TransferClient


def upload(
    link: TransferClient, source: Path, fingerprint: str, tell: Callable[[str], object]
) -> str:
    """Upload a file or a folder to a site.

    Returns its path there. An upload that was cut off goes on with the files that are missing.
    """
    name = f"data/{fingerprint[:16]}/{source.name}"
    files = {str(name / path.relative_to(source)): path for path in files_under(source)}
    if lacking := link.lacking(files):
        size = sum(file.size for file in lacking)
        tell(
            f"Sending {source} ({format_size(size)}) to {link.transport.name}. Later jobs reuse it."
        )
        link.upload(lacking)
    return f"{link.site.root}/{name}"


def download_name(url: str) -> str:
    """The path under a site's root to which a URL is downloaded."""
    return f"data/{short_digest(url)}/{posixpath.basename(urlsplit(url).path).strip('.') or 'data'}"


def download(link: TransferClient, url: str) -> str:
    """Have the site's login node download a URL, since its workers may have no network.

    Returns its path there.
    """
    path = f"{link.site.root}/{download_name(url)}"
    try:
        link.ask("download", silence=None, url=url, path=path)
    except RefusedError as error:
        raise RefusedError(f"Cannot fetch --data {url}. {error} Check the address.") from None
    return path


def find(link: TransferClient, path: str) -> str | None:
    """The absolute form of a path at a site, if it exists there."""
    return link.ask("exists", path=path)[0].get("path")
