"""What the submit knows about the build of torch that a job is to get. The builder decides."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import NamedTuple

from ..model.spec import Spec
from ..runner.system.installed import Package
from . import cards, cuda
from .cuda import PYPI, Build, Hardware

# Each release has only some of these, and pip tells which. PyPI's stands for those yet to come.
_BUILDS = (PYPI, "cu132", "cu130", "cu129", "cu128", "cu126", "cu124", "cu121", "cu118")


class KernelTorch(NamedTuple):
    """The torch that is installed here. It is not imported."""

    version: str
    label: str  # What follows the plus, if anything does.
    is_cpu: bool
    cuda: str  # As a build's name, also for PyPI's and conda's, which have no label.

    @classmethod
    def of(cls, package: Package) -> KernelTorch:
        version, _, label = package.version.partition("+")
        text = package.read("torch/version.py").decode(errors="replace")
        kind, _, release = (cuda.compiled_for(text) or "").partition(" ")
        is_cpu = label == "cpu" or bool(text and not kind)
        return cls(
            version, label, is_cpu, f"cu{release.replace('.', '')}" if kind == "cuda" else ""
        )

    def why_replace(self, spec: Spec, on_gpu: bool) -> str | None:
        """None if it can run the job, for all that is known."""
        if spec.torch_build:
            named = Build.parse(spec.torch_build, self.version).name
            own_names = ["cpu"] if self.is_cpu else [self.label or PYPI, self.cuda]
            if named in own_names:
                return None
            return f"torch here is not the `{named}` build. The job gets that one, of the same version."
        if not (on_gpu and spec.gpus):
            return None
        if self.is_cpu:
            return "torch here is a CPU build. The job gets the GPU build of that version."
        card = cards.capability(spec.gpus.type or "")
        # A build that is neither PyPI's nor PyTorch's has whatever kernels its maker chose.
        if card and self.label in ("", self.cuda) and not self._has_kernels_for(card):
            return (
                f"torch here has no kernels for the {spec.gpus.type}. The job gets another build "
                "of that version."
            )
        return None

    def _has_kernels_for(self, card: float) -> bool:
        build = Build(self.cuda, self.version)
        if not self.label and build.cuda and build.cuda < (13, 0) and card < 10:
            return True  # It may be conda's, and those keep old cards for as long as CUDA does.
        return build.has_kernels_for(card)


class Choice(NamedTuple):
    """The builds of torch that the builder may choose from."""

    own: str
    others: list[str]
    cards: list[float]
    notes: list[str]


def choose(torch: KernelTorch, spec: Spec, gpu_types: Callable[[], Sequence[str]]) -> Choice:
    """The builds to choose from, and the cards to choose for where the builder cannot see them."""
    if spec.torch_build:
        return Choice(spec.torch_build, [], [], [])
    own = "" if torch.is_cpu else torch.label
    if spec.on_pods:
        return Choice(own, list(_BUILDS), [], [])
    found = {cards.capability(name) for name in gpu_types()}
    if not found or None in found:
        note = (
            "The cluster does not tell which GPU the job will get, so the build of torch is chosen "
            "without that. For a V100 or older, give --torch-build cu126."
        )
        return Choice(own, list(_BUILDS), [], [] if own else [note])
    known = sorted(filter(None, found))
    builds = [Build(name, torch.version) for name in _BUILDS]
    best = cuda.in_order(None, builds, Hardware(cards=tuple(known)))[0]
    notes = []
    if not all(map(best.has_kernels_for, known)):
        notes.append(
            "No one build of torch suits all the GPUs that the job may get. Name their type, as in "
            "--gpus TYPE:1."
        )
    return Choice(own, list(_BUILDS), known, notes)
