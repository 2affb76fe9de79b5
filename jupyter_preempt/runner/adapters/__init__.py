"""What the runner knows about libraries. Each module is loaded only after its library is."""

from __future__ import annotations

import functools
import importlib
from collections.abc import Callable

from ..imports import when_imported
from . import fitting

ENTRY_POINTS = "jupyter_preempt.adapters"
# Inside a job, these also change how the library behaves.
_INSTALLED = {
    "torch": (
        "torch_state",
        "torch_cuda",
        "torch_use",
        "torch_loader",
        "torch_distributed",
        "torch_compiled",
    ),
    "torch.distributed.fsdp": ("torch_sharded",),
    "deepspeed": ("deepspeed_state",),
    "tqdm": ("tqdm_bars",),
    "accelerate": ("accelerate_state",),
    "transformers.trainer": ("training.transformers_trainer",),
    "keras": ("training.keras_fit",),
    "xgboost": ("training.xgboost_train",),
    "lightgbm": ("lightgbm_state", "training.lightgbm_train"),
}
# These serve several packages, and are told which.
_SHARED = {
    "training.lightning_trainer": ("lightning.pytorch", "pytorch_lightning"),
    "trackers": ("torch.utils.tensorboard", "tensorboardX", "mlflow", "wandb"),
}

trains = False  # Whether the job has loaded a library whose loop resumes.


def install(warn: Callable[[str], object]) -> None:
    for library, adapters in _INSTALLED.items():
        for adapter in adapters:
            when_imported(library, functools.partial(_install, warn, library, adapter))
    for adapter, libraries in _SHARED.items():
        for library in libraries:
            when_imported(library, functools.partial(_install, warn, library, adapter))


def _install(warn: Callable[[str], object], library: str, adapter: str) -> None:
    global trains
    if text := fitting.describe(library.partition(".")[0]):
        warn(text)
        return
    try:
        module = importlib.import_module(f"{__name__}.{adapter}")
        module.install(*[library] * (adapter in _SHARED))
    except (ImportError, AttributeError, KeyError) as error:
        if adapter != "torch_sharded":  # transformers imports FSDP whether or not it is used.
            warn(
                f"This version of {library} is not one that jupyter-preempt knows ({error}). After "
                "an eviction, its work may start again. See docs/libraries.md for those that are."
            )
        return
    trains |= adapter.startswith("training.")


@functools.cache
def registered() -> dict[str, str]:
    """Other people's adapters in this environment: for each library, `module:function`."""
    from importlib import metadata

    return {point.name: point.value for point in metadata.entry_points(group=ENTRY_POINTS)}


def install_registered(adapters: dict[str, str], warn: Callable[[str], object]) -> None:
    def load(library: str, place: str) -> None:
        global trains
        module, _, function = place.partition(":")
        try:
            found = importlib.import_module(module)
        except ImportError as error:
            warn(f"The adapter for {library} is not on this worker ({error}). Install it there.")
            return
        trains = True
        getattr(found, function)()

    for library, place in adapters.items():
        when_imported(library, functools.partial(load, library, place))
