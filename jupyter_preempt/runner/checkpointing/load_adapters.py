"""Installs the adapters of each library, once the job has imported that library."""

from __future__ import annotations

import functools
import importlib
from collections.abc import Callable

from ..state.registry import LOOP_ADAPTERS
from ..system import library_versions
from ..system.import_hooks import when_imported

ENTRY_POINTS = "jupyter_preempt.adapters"
_RUNNER = "jupyter_preempt.runner"
# Inside a job, these also change how the library behaves.
_INSTALLED = {
    "torch": (
        "adapters.torch.tensors",
        "adapters.torch.cuda_objects",
        "devices.gpu_use",
        "adapters.torch.data_loader",
        "adapters.torch.process_groups",
        "adapters.torch.rendezvous",
        "adapters.torch.compiled",
    ),
    "torch.distributed.fsdp": ("adapters.torch.sharded_models",),
    "torchdata.stateful_dataloader": ("adapters.torch.stateful_loader",),
    "sqlite3": ("adapters.sqlite_state",),
    "gzip": ("adapters.files.gzip_files",),
    "bz2": ("adapters.files.bz2_files",),
    "lzma": ("adapters.files.lzma_files",),
    "tarfile": ("adapters.files.tar_files",),
    "pyarrow": ("adapters.files.arrow_files",),
    "pyarrow.parquet": ("adapters.files.parquet_files",),
    "lmdb": ("adapters.files.lmdb_files",),
    "deepspeed": ("adapters.deepspeed_state",),
    "datasets.arrow_writer": ("adapters.datasets_maps",),
    "joblib": ("adapters.joblib_maps",),
    "tqdm": ("adapters.tqdm_bars",),
    "accelerate": ("adapters.accelerate_state",),
    "transformers.trainer": ("library_loops.transformers_trainer",),
    "keras": ("library_loops.keras_fit",),
    "xgboost": ("library_loops.xgboost_train",),
    "lightgbm": ("adapters.lightgbm_state", "library_loops.lightgbm_train"),
}
# These serve several packages, and are told which.
_SHARED = {
    "library_loops.lightning_trainer": ("lightning.pytorch", "pytorch_lightning"),
    "adapters.trackers": ("torch.utils.tensorboard", "tensorboardX", "mlflow", "wandb"),
}


def install(warn: Callable[[str], object]) -> None:
    """Arrange for each built-in adapter to be installed when its library is imported."""
    for library, adapters in _INSTALLED.items():
        for adapter in adapters:
            when_imported(library, functools.partial(_install, warn, library, adapter))
    for adapter, libraries in _SHARED.items():
        for library in libraries:
            when_imported(library, functools.partial(_install, warn, library, adapter))


def _install(warn: Callable[[str], object], library: str, adapter: str) -> None:
    if text := library_versions.describe(library.partition(".")[0]):
        warn(text)
        return
    try:
        module = importlib.import_module(f"{_RUNNER}.{adapter}")
        if adapter in _SHARED:
            module.install(library)
        else:
            module.install()
    except (ImportError, AttributeError, KeyError) as error:
        # transformers imports FSDP whether or not it is used.
        if library != "torch.distributed.fsdp":
            warn(
                f"This version of {library} is not one that jupyter-preempt knows ({error}). After "
                "an eviction, its work may start again. See docs/libraries.md for those that are."
            )
        return
    if adapter.startswith("library_loops."):
        LOOP_ADAPTERS.add(adapter)


@functools.cache
def registered() -> dict[str, str]:
    """The third-party adapters in this environment: for each library, `module:function`."""
    from importlib import metadata

    return {point.name: point.value for point in metadata.entry_points(group=ENTRY_POINTS)}


def install_registered(adapters: dict[str, str], warn: Callable[[str], object]) -> None:
    """Arrange for these third-party adapters to be installed when their libraries are imported."""

    def load(library: str, place: str) -> None:
        module, _, function = place.partition(":")
        try:
            found = importlib.import_module(module)
        except ImportError as error:
            warn(f"The adapter for {library} is not on this worker ({error}). Install it there.")
            return
        LOOP_ADAPTERS.add(place)
        getattr(found, function)()

    for library, place in adapters.items():
        when_imported(library, functools.partial(load, library, place))
