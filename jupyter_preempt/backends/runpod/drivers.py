"""Keeps a job off RunPod's machines whose driver is too old for its torch."""

from __future__ import annotations

from collections.abc import Sequence

from ...environments import cards
from ...environments.cuda import Hardware
from ...environments.torch_install import builds_for
from ...environments.wanted import PackageRequest

_OF_THE_IMAGE = (12, 8)  # The default image does not start with an older driver.


def allowed_cuda_versions(packages: PackageRequest, gpu: str, offered: Sequence[str]) -> list[str]:
    """Those of `offered` that run the first choice of build, or else the first that any runs."""
    versions = {text: tuple(map(int, text.split("."))) for text in offered}
    card = cards.capability(gpu)
    newest = max(version[0] for version in versions.values())
    hardware = Hardware(newest, (card,) if card else ())
    builds = builds_for(packages.request(), hardware)
    if not builds:
        return []
    return [
        text
        for text, version in versions.items()
        if version >= _OF_THE_IMAGE and builds[0].runs_with(version[0])
    ]
