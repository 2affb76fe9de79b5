"""Which packages a job needs."""

from __future__ import annotations

import dataclasses
import re
import shlex
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from ..formats.bundle import BundleManifest
from ..formats.errors import PreemptError
from ..model.spec import Spec
from ..model.user_files import read_text
from . import cuda, torch_choice
from .libraries import UsedLibraries

_FOR_GPU = {
    "jax": "jax[cuda12]",
    "tensorflow": "tensorflow[and-cuda]",
    "tensorflow-cpu": "tensorflow[and-cuda]",
}


@dataclass(frozen=True)
class PackageRequest:
    """An environment that is to be built. The first four are the texts of files."""

    requirements: str = ""
    constraints: str = ""
    optional: str = ""  # Installed where there is a wheel.
    conda: str = ""  # An environment.yml, in place of the other three.
    notes: list[str] = field(default_factory=list)
    own_build: str = ""  # Of torch: the kernel's, or the one that the user has named.
    other_builds: list[str] = field(default_factory=list)
    cards: list[float] = field(default_factory=list)  # The compute capabilities that it may get.
    on_card: bool = False  # It is built beside the job's GPU, so its torch can be tried.

    def request(self) -> dict[str, str]:
        """For the builder."""
        where_needed = {
            "optional": self.optional,
            "own_build": self.own_build,
            "other_builds": " ".join(self.other_builds),
            "cards": " ".join(map(str, self.cards)),
            "on_card": "yes" if self.on_card else "",
        }
        files = {name: getattr(self, name) for name in ("requirements", "constraints", "conda")}
        return files | {name: text for name, text in where_needed.items() if text}


def for_job(
    spec: Spec, manifest: BundleManifest, gpu_types: Callable[[], Sequence[str]]
) -> PackageRequest | None:
    """The environment to build for a job. None if it runs with an interpreter as it is.

    `gpu_types` may have to ask a cluster, so it is called only when needed.
    """
    on_gpu = spec.gpus is not None and spec.backend != "local"
    if spec.requirements:
        return _from_requirements(spec, Path(spec.requirements), on_gpu)
    if has_own_packages(spec, manifest) or not (spec.away or on_gpu or spec.torch_build):
        return None
    libraries = UsedLibraries(manifest.imports, manifest.loaded)
    if "torch" not in libraries.required:
        return _pinned(libraries, on_gpu) if spec.away else None
    torch = torch_choice.KernelTorch.of(libraries.installed.packages["torch"])
    why_another = torch.why_replace(spec, on_gpu)
    if not (spec.away or why_another):
        return None
    packages = _pinned(libraries, on_gpu)
    if not (on_gpu or spec.torch_build):
        return packages
    choice = torch_choice.choose(torch, spec, gpu_types)
    return dataclasses.replace(
        packages,
        notes=[*packages.notes, *filter(None, [why_another]), *choice.notes],
        own_build=choice.own,
        other_builds=choice.others,
        cards=choice.cards,
        on_card=on_gpu and spec.on_pods,
    )


def _from_requirements(spec: Spec, path: Path, on_gpu: bool) -> PackageRequest:
    if spec.image and not spec.on_pods:
        raise PreemptError(
            "An image has its own packages. Choose one of --image and --requirements."
        )
    packages = from_file(path, elsewhere=spec.away)
    has_torch = "torch" in cuda.family_pins(packages.requirements)
    return dataclasses.replace(packages, on_card=on_gpu and spec.on_pods and has_torch)


def has_own_packages(spec: Spec, manifest: BundleManifest) -> bool:
    """Whether the user has said what the worker's packages are."""
    return bool(spec.requirements or spec.python or spec.image or manifest.prepare)


def from_imports(imports: Iterable[str], gpu: bool) -> PackageRequest:
    """The versions that this interpreter has, of these modules and of all that they depend on."""
    return _pinned(UsedLibraries(imports, {}), gpu)


def _pinned(libraries: UsedLibraries, gpu: bool) -> PackageRequest:
    def pins(names: Iterable[str], renamed: dict[str, str]) -> str:
        lines = []
        for name in sorted(names):
            # `==2.1.0` would prefer `2.1.0+cpu` wherever an index has it.
            operator = "===" if gpu and name in cuda.TORCH_FAMILY else "=="
            version = libraries.installed.packages[name].version.partition("+")[0]
            lines.append(f"{renamed.get(name, name)}{operator}{version}\n")
        return "".join(lines)

    notes = [
        f"`{module}` is not an installed package here, so the worker's environment will not have it. "
        "If the job needs it, list it in a file for --requirements."
        for module in libraries.absent
    ]
    frameworks = libraries.frameworks.difference(libraries.absent)
    if gpu and frameworks and not libraries.installed.providers(frameworks):
        notes.append(
            f"The job's libraries compute with {' or '.join(sorted(frameworks))}, which is not "
            "installed here, so the worker will not have it. Install it here (a CPU build will "
            "do), or list it in a file for --requirements."
        )
    return PackageRequest(
        requirements=pins(libraries.required, _FOR_GPU if gpu else {}),
        constraints=pins(libraries.dependencies, {}),
        optional=pins(libraries.optional, {}),
        notes=notes,
    )


def from_file(path: Path, elsewhere: bool) -> PackageRequest:
    """The packages in a pip or conda file. What it includes is read too, so that the hash covers it."""
    if path.suffix in (".yml", ".yaml"):
        return PackageRequest(conda=read_text(path))
    lines = list(_lines(path, False, elsewhere, ()))
    return PackageRequest(
        "".join(f"{text}\n" for constrains, text in lines if not constrains),
        "".join(f"{text}\n" for constrains, text in lines if constrains),
    )


def _lines(
    path: Path, constrains: bool, elsewhere: bool, including: tuple[Path, ...]
) -> Iterator[tuple[bool, str]]:
    if path.resolve() in including:
        raise PreemptError(f"{path} includes itself. Remove that line.")
    for line in read_text(path).replace("\\\n", " ").splitlines():
        line = re.sub(r"(^|\s)#.*", "", line).strip()
        included = re.fullmatch(r"(?:-([rc])|--(r)equirement|--(c)onstraint)[\s=]*([^:]+)", line)
        local = re.fullmatch(
            r"(-e\s*|--editable[\s=]+|-f\s*|--find-links[\s=]+|)(\.[^:]*|[^:]+\.whl)", line
        )
        if included:
            inner = path.parent / included[4].strip("\"'")
            limits = constrains or "c" in included.groups()
            yield from _lines(inner, limits, elsewhere, (*including, path.resolve()))
        elif local and not Path(local[2]).is_absolute():
            if elsewhere:
                raise PreemptError(
                    f"`{line}` in {path} names a path on this machine, which the cluster does not "
                    "have. Remove it: the modules that a job imports from your project go with it."
                )
            place = str((path.parent / local[2]).resolve())
            yield constrains, local[1] + (shlex.quote(place) if local[1] else place)
        elif line:
            yield constrains, line
