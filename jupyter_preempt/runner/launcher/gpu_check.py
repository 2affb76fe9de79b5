"""Stops a job that asked for GPUs before it starts, if its framework cannot use them here.

The trial runs in a process of its own, because the job may want to fork or choose devices before
CUDA starts. What works decides. Versions only explain a failure.
"""

from __future__ import annotations

import contextlib
import glob
import json
import os
import re
import socket
import sys
from pathlib import Path

from ...formats.bundle import BundleManifest
from ...formats.errors import PreemptError
from ...formats.inputs import short_digest
from ...formats.run_layout import RunLayout
from ...formats.run_settings import RunSettings
from ..system import proc
from ..system.installed import FRAMEWORKS
from .gpu_probe import REPORT, Trial
from .processes import ProcessStarter

SWITCH = "JUPYTER_PREEMPT_CHECK_GPU"
_OWN_BUILD = "--python, --requirements or --image"
_CHOOSE_CARDS_AND_LIBRARIES = (
    *("CUDA_VISIBLE_DEVICES", "NVIDIA_VISIBLE_DEVICES", "SLURM_JOB_GPUS", "SLURM_STEP_GPUS"),
    *("PATH", "PYTHONPATH", "LD_LIBRARY_PATH"),
)


def require_gpu(
    starter: ProcessStarter, manifest: BundleManifest, settings: RunSettings, layout: RunLayout
) -> None:
    """Raise unless one of the job's frameworks computes on the GPU. A pass is remembered."""
    modules = _modules(manifest)
    if not (settings.gpus and modules) or starter.env.get(SWITCH) == "0":
        return
    memo = layout.root / "gpu-checks" / short_digest(_circumstances(starter, settings))
    if _has_passed(memo):
        return
    output = starter.run_module("runner.launcher.gpu_probe", modules)
    report = re.search(f"^{re.escape(REPORT)}(.*)", output, re.MULTILINE)
    if not report:  # The job itself will report any other trouble better.
        return
    trials = [Trial(**fields) for fields in json.loads(report[1])]
    if not trials or trials[-1].works:
        _remember_pass(memo, trials[-1].file if trials else "")
    elif not any("out of memory" in trial.error for trial in trials):  # That may pass.
        raise PreemptError(_refusal(trials, manifest))


def _modules(manifest: BundleManifest) -> list[str]:
    """What the job imports, and the frameworks that those libraries had loaded in the kernel."""
    held = {name for name in FRAMEWORKS if manifest.loaded.get(name)}
    standard = getattr(sys, "stdlib_module_names", ())  # Python 3.9 has no such list.
    return sorted(held.union(manifest.imports).difference(standard, ["jupyter_preempt"]))


def _circumstances(starter: ProcessStarter, settings: RunSettings) -> str:
    """What the outcome depends on. A driver changes only with a boot or a reload of its module."""
    parts: list[object] = [socket.gethostname(), sorted(glob.glob("/dev/nvidia*"))]
    parts += [proc.boot_id(), proc.nvidia_driver()]
    parts += [starter.interpreter, settings.image, settings.env]
    parts += [starter.env.get(name) for name in _CHOOSE_CARDS_AND_LIBRARIES]
    return json.dumps(parts)


def _installed_at(file: str) -> int | None:
    """None for a file that only the job's image has."""
    with contextlib.suppress(OSError):
        return os.stat(file).st_ctime_ns
    return None


def _has_passed(memo: Path) -> bool:
    with contextlib.suppress(OSError, ValueError):
        file, installed_at = json.loads(memo.read_text())
        return bool(installed_at == _installed_at(file))
    return False


def _remember_pass(memo: Path, framework_file: str) -> None:
    with contextlib.suppress(OSError):
        memo.parent.mkdir(exist_ok=True)
        memo.write_text(json.dumps([framework_file, _installed_at(framework_file)]))


def _refusal(trials: list[Trial], manifest: BundleManifest) -> str:
    text = f"The job asked for GPUs, but {'. Also, '.join(map(explain, trials))}"
    if not any(trial.framework in manifest.imports for trial in trials):
        names = " or ".join(trial.framework for trial in trials)
        text += (
            f". It uses {names} through another library. If something else is to use the GPU, "
            f"give --env {SWITCH}=0"
        )
    return text


def explain(trial: Trial) -> str:
    """The cause of a failure, and its fix."""
    said = trial.error.partition("\n")[0].rstrip(".")
    if trial.framework != "torch":
        return (
            f"{trial.framework} sees none here{f' ({said})' if said else ''}. Give it a GPU build "
            f"with {_OWN_BUILD}, or load the driver's module in the profile's `setup`"
        )
    if "no kernel image" in trial.error:
        return _explain_card(trial)
    if trial.card:
        return (
            f"torch cannot compute on the {trial.card} here: {said}. The card may be faulty or "
            "taken. Resume the job, on another node if that happens again"
        )
    if not trial.is_gpu_build:
        return (
            f"torch sees none here, because {trial.version} is a CPU build. Give the job a GPU "
            f"build with {_OWN_BUILD}, or name one with --torch-build"
        )
    if re.search("driver.*(too old|insufficient)", trial.error):
        return _explain_driver(trial)
    return (
        f"torch sees none here{f' ({said})' if said else ''}. It is a GPU build, so check that "
        "`nvidia-smi` lists a GPU on the worker and that CUDA_VISIBLE_DEVICES does not hide it, "
        "or load the driver's module in the profile's `setup`"
    )


def _explain_driver(trial: Trial) -> str:
    cause = f"the driver here is too old for torch {trial.version}, a build for CUDA {trial.cuda}"
    found = re.search(r"found version (\d+)", trial.error)  # 12040 is CUDA 12.4.
    if not found:
        return f"{cause}. {_other_build('an older CUDA', 'cu126')}"
    major, minor = int(found[1]) // 1000, int(found[1]) % 1000 // 10
    example = {11: "cu118", 12: "cu128" if minor >= 8 else "cu126"}.get(major, f"cu{major}{minor}")
    return f"{cause}: it supports CUDA {major}.{minor}. {_other_build(f'CUDA {major}', example)}"


def _explain_card(trial: Trial) -> str:
    built_for = [int(number) for number in re.findall(r"_(\d+)", " ".join(trial.architectures))]
    if trial.capability < min(built_for, default=0):
        verdict, fix = "too old for", _other_build("an older CUDA", "cu126")
    elif trial.capability > max(built_for, default=trial.capability):
        verdict, fix = "too new for", _other_build("a newer CUDA", "cu130")
    else:
        verdict, fix = "not supported by", f"Give the job a build for it with {_OWN_BUILD}"
    return (
        f"the {trial.card} here (sm_{trial.capability}) is {verdict} torch {trial.version}, which "
        f"has kernels for {', '.join(trial.architectures)}. {fix}. Or ask for another type of GPU"
    )


def _other_build(cuda: str, example: str) -> str:
    return (
        f"Resume the job with a build for {cuda}, as in --torch-build {example}, or put one in "
        f"its {_OWN_BUILD}"
    )
