"""The environment variables that hold a user's own keys for a cloud."""

from __future__ import annotations

import re
from collections.abc import Iterable

_CLOUDS = (
    "AWS|AZURE(?!_OPENAI)|ARM|GCP|GCLOUD|CLOUDSDK|GOOGLE_OAUTH|OCI|IBMCLOUD|NEBIUS|DIGITALOCEAN"
    "|RUNPOD|LAMBDA|VAST|VASTAI|CUDO|FLUIDSTACK|PAPERSPACE|PRIME|HYPERBOLIC|SEEWEB|SHADEFORM|YOTTA"
    "|MITHRIL|VERDA|SCP|VSPHERE|CLOUDFLARE|R2|COREWEAVE|SKYPILOT"
)
_KEY = re.compile(
    rf"({_CLOUDS})_(\w+_)?((API)?KEY(_ID)?|TOKEN(_BEDROCK)?|SECRET|PASSWORD|CONNECTION_STRING)"
)


def cloud_keys_among(names: Iterable[str]) -> set[str]:
    """A kernel may have set these only so that we can reach a bucket or rent a machine."""
    return set(filter(_KEY.fullmatch, names))
