"""Which packages a job needs."""

from __future__ import annotations

import contextlib
import re
import shlex
import sys
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from importlib import metadata
from pathlib import Path

from packaging.requirements import Requirement
from packaging.utils import canonicalize_name
from packaging.version import Version

from ..model.spec import Spec
from ..model.typed import read_text
from ..runner.bundle import Manifest
from ..runner.formats import PreemptError

# The runner brings these, or stands in for them.
_OURS = {"jupyter_preempt", "IPython", "ipywidgets", "ipykernel", "__main__"}
_TORCH = ("torch", "torchvision", "torchaudio")
_FOR_GPU = {
    "jax": "jax[cuda12]",
    "tensorflow": "tensorflow[and-cuda]",
    "tensorflow-cpu": "tensorflow[and-cuda]",
}


@dataclass(frozen=True)
class Wanted:
    requirements: str = ""
    constraints: str = ""
    conda: str = ""  # An environment.yml, in place of the other two.
    notes: list[str] = field(default_factory=list)


def for_job(spec: Spec, manifest: Manifest) -> Wanted | None:
    """None if the job runs with an interpreter as it is."""
    if spec.requirements:
        if spec.image and not spec.on_pods:
            raise PreemptError(
                "An image has its own packages. Choose one of --image and --requirements."
            )
        return from_file(Path(spec.requirements), elsewhere=spec.away)
    if spec.python or spec.image or manifest.prepare:
        return None
    on_gpu = spec.gpus is not None and spec.backend != "local"
    swap = on_gpu and "torch" in manifest.imports and has_cpu_torch()
    if not (spec.away or swap):
        return None
    packages = from_imports(manifest.imports, on_gpu)
    packages.notes.extend(
        ["torch here is a CPU build. The job gets the GPU build of that version."] * swap
    )
    return packages


def has_cpu_torch() -> bool:
    """Without importing it. Only its `version.py` tells: conda's builds have no `+cpu`."""
    with contextlib.suppress(metadata.PackageNotFoundError, OSError):
        torch = metadata.distribution("torch")
        if torch.version.endswith("+cpu"):
            return True
        text = Path(str(torch.locate_file("torch/version.py"))).read_text()
        return not re.search(r"^(cuda|hip|xpu)\b.*= *['\"]", text, re.MULTILINE)
    return False


def from_imports(imports: Iterable[str], gpu: bool) -> Wanted:
    """The versions that this interpreter has, of these modules and of all that they depend on."""
    modules = set(imports) - _OURS - sys.stdlib_module_names
    # torch does not say that it needs NumPy, and `tensor.numpy()` does.
    modules |= {"numpy"} if "torch" in modules and "numpy" in sys.modules else set()
    providers = metadata.packages_distributions() if modules else {}
    names = sorted(
        {canonicalize_name(name) for module in modules for name in providers.get(module, ())}
    )
    notes = [
        f"`{module}` is not an installed package here, so the worker's environment will not have it. "
        "If the job needs it, list it in a file for --requirements."
        for module in sorted(modules - providers.keys())
    ]
    needed = _closure(names) - set(names)
    # PyPI's torch for Linux brings its own CUDA libraries, whatever those here are.
    needed = {name for name in needed if not name.startswith(("nvidia-", "triton", "cuda-"))}
    return Wanted(
        "".join(f"{_pin(name, gpu, _FOR_GPU if gpu else {})}\n" for name in names),
        "".join(f"{_pin(name, gpu, {})}\n" for name in sorted(needed)),
        notes=notes,
    )


def _pin(name: str, gpu: bool, renamed: dict[str, str]) -> str:
    # `==2.1.0` would prefer `2.1.0+cpu` wherever an index has it.
    operator = "===" if gpu and name in _TORCH else "=="
    return f"{renamed.get(name, name)}{operator}{Version(metadata.version(name)).public}"


def _closure(names: Iterable[str]) -> set[str]:
    found, waiting = set(), list(names)
    while waiting:
        name = canonicalize_name(waiting.pop())
        with contextlib.suppress(metadata.PackageNotFoundError, ValueError):
            if name not in found:
                needs = list(map(Requirement, metadata.requires(name) or ()))
                found.add(str(name))
                waiting += [
                    n.name for n in needs if not n.marker or n.marker.evaluate({"extra": ""})
                ]
    return found


def from_file(path: Path, elsewhere: bool) -> Wanted:
    """pip's or conda's. What the file includes is read too, so that the hash covers it."""
    if path.suffix in (".yml", ".yaml"):
        return Wanted(conda=read_text(path))
    lines = list(_lines(path, False, elsewhere, ()))
    return Wanted(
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
                    "have. Remove it: the modules that a job imports from your project travel with it."
                )
            place = str((path.parent / local[2]).resolve())
            yield constrains, local[1] + (shlex.quote(place) if local[1] else place)
        elif line:
            yield constrains, line
