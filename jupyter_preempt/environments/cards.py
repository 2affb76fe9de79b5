"""Tells a GPU's compute capability from what a cluster or a provider calls it."""

from __future__ import annotations

import re

# A later card that is missing here counts as unknown, and gets PyPI's build.
_CAPABILITIES = {
    r"b[123]00|gb[23]00": 10.0,
    r"blackwell|rtx ?pro ?\d{4}|(rtx ?)?50[6-9]0(ti)?": 12.0,
    r"g?h[12]00|h800|hopper": 9.0,
    r"l4|l40s?|(rtx ?)?40[6-9]0(ti)?|ada": 8.9,
    r"a10g?|a16|a40|(rtx ?)?a[2456][05]00|(rtx ?)?30[6-9]0(ti)?": 8.6,
    r"a100|a800|a30|ampere": 8.0,
    r"t4|rtx ?[4568]000|(rtx ?)?20[678]0(ti)?|titan ?rtx|turing": 7.5,
    r"g?v100(s|l|d\d+q)?|titan ?v|volta": 7.0,
    r"p100l?|p40?|p[456]000|(gtx ?)?10[678]0(ti)?|titan ?xp|pascal": 6.0,
    r"m[46]0|titan ?x|maxwell": 5.2,
    r"k80|kepler": 3.7,
}


def capability(name: str) -> float | None:
    """The compute capability of a GPU such as `v100` or `NVIDIA GeForce RTX 4090`, if it is known."""
    words = " ".join(re.findall(r"[a-z0-9]+", name.lower()))
    for pattern, found in _CAPABILITIES.items():
        if re.search(rf"\b(tesla|nvidia)?({pattern})(\b|sxm|pcie|nvl)", words):
            return found
    return None
