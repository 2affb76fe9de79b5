"""The tables through which parts of the runner teach the pickler about their objects."""

from __future__ import annotations

import importlib
import sys
from collections.abc import Callable, Iterable
from typing import Any, TypeVar

T = TypeVar("T")

# The runner's module for each prefix of a stored name, and the library that it adapts, if any.
_MODULES = {
    "builtin": ("state.reducers", "builtins"),
    "column": ("state.columns", "builtins"),
    "pickle": ("state.own_pickles", "builtins"),
    "container": ("state.own_containers", "builtins"),
    "code": ("state.definitions", "builtins"),
    "class": ("state.classes", "builtins"),
    "cache": ("state.caches", "builtins"),
    "context": ("state.contexts", "builtins"),
    "counter": ("state.counters", "builtins"),
    "values": ("state.shared_values", "multiprocessing.sharedctypes"),
    "segment": ("state.shared_segments", "multiprocessing.shared_memory"),
    "file": ("state.files", "builtins"),
    "open": ("state.open_files", "builtins"),
    "memory": ("state.memory_files", "builtins"),
    "logging": ("state.log_handlers", "builtins"),
    "handle": ("state.handles", "builtins"),
    "memento": ("state.temporary_state", "builtins"),
    "iterator": ("flow.iterators", "builtins"),
    "bookmark": ("state.bookmarks", "builtins"),
    "frame": ("flow.frames", "builtins"),
    "plain": ("flow.plain_frames", None),
    "block": ("flow.blocks", "builtins"),
    "capture": ("cell.capturing", None),
    "channel": ("background.channels", "builtins"),
    "thread": ("background.threads", "builtins"),
    "pool": ("background.pools", None),
    "executor": ("background.executors", "builtins"),
    "process-pool": ("background.process_pools", "multiprocessing.pool"),
    "pipe": ("background.pipes", None),
    "process": ("background.processes", "multiprocessing"),
    "background": ("background.saving", None),
    "numpy": ("adapters.numpy_state", "numpy"),
    "arrays": ("adapters.small_arrays", "numpy"),
    "torch": ("adapters.torch.tensors", "torch"),
    "tensors": ("adapters.torch.small_tensors", "torch"),
    "cuda": ("adapters.torch.cuda_objects", "torch"),
    "unplaced": ("devices.unplaced", None),
    "bitsandbytes": ("adapters.bitsandbytes_state", "bitsandbytes"),
    "jax": ("adapters.jax_state", "jax"),
    "loader": ("adapters.torch.data_loader", "torch"),
    "stateful-loader": ("adapters.torch.stateful_loader", "torchdata.stateful_dataloader"),
    "datasets": ("adapters.datasets_maps", "datasets.arrow_writer"),
    "joblib": ("adapters.joblib_maps", "joblib"),
    "datasets-seeking": ("adapters.datasets_seeking", "datasets.iterable_dataset"),
    "tqdm": ("adapters.tqdm_bars", "tqdm"),
    "widget": ("adapters.widgets", "ipywidgets"),
    "sqlite": ("adapters.sqlite_state", "sqlite3"),
    "calls": ("adapters.files.call_log", None),
    "compressor": ("adapters.files.compressors", None),
    "gzip": ("adapters.files.gzip_files", "gzip"),
    "bz2": ("adapters.files.bz2_files", "bz2"),
    "lzma": ("adapters.files.lzma_files", "lzma"),
    "zip": ("adapters.files.zip_files", "zipfile"),
    "tar": ("adapters.files.tar_files", "tarfile"),
    "hdf5": ("adapters.files.hdf5_files", "h5py"),
    "arrow": ("adapters.files.arrow_files", "pyarrow"),
    "parquet": ("adapters.files.parquet_files", "pyarrow.parquet"),
    "lmdb": ("adapters.files.lmdb_files", "lmdb"),
    "distributed": ("adapters.torch.process_groups", "torch"),
    "compiled": ("adapters.torch.compiled", "torch"),
    "sharded": ("adapters.torch.sharded_models", "torch.distributed.fsdp"),
    "accelerate": ("adapters.accelerate_state", "accelerate"),
    "keras": ("adapters.keras_state", "keras"),
    "keras-fit": ("library_loops.keras_fit", None),
    "plum": ("adapters.plum_functions", "plum"),
    "scipy": ("adapters.scipy_distributions", "scipy.stats"),
    "xgboost": ("adapters.xgboost_state", "xgboost"),
    "lightgbm": ("adapters.lightgbm_state", "lightgbm"),
    "tracker": ("adapters.trackers", "builtins"),
}

# The modules above that could not be imported: the library of each, and the error.
_UNFIT: dict[str, tuple[str, str]] = {}
# The name of each `@stored` function or class, by its id.
STORED: dict[int, str] = {}
_BY_NAME: dict[str, Any] = {}
# How each type is pickled: see `reduces`.
REDUCERS: dict[type, Callable[[Any, Any], Any]] = {}
# For many objects of exactly this type: given a `tables.Table` and them, their column or None.
COLUMNS: dict[type, Callable[[Any, list[Any]], Any]] = {}
# Those of these types whose objects are only values, so that it does not matter which are the same.
SCALARS: set[type] = set()
# What each type is compared by: see `content_of`.
CONTENTS: dict[type, Callable[[Any], Any]] = {}
# Quicker, for a small array of exactly this type: a key for all of its `CONTENTS` but the last, and
# the bytes that are the last. Else None.
SMALL_CONTENTS: dict[type, Callable[[Any], Any]] = {}
# For an object whose content is out of sight: makes a `Stream` that reads and replaces that.
IN_PLACE: dict[type, Callable[[Any], Any]] = {}
# For an object that keeps a file open: its `open_files.FileAdapter`.
FILE_ADAPTERS: dict[type, Any] = {}
# For an object of exactly this type: makes an iterator over it that can be saved.
ITERATORS: dict[type, Callable[[Any], Any]] = {}
# What counts of a large value when it may be on a device, where only a checksum is cheap.
SUMMARIES: dict[type, Callable[[Any], Any]] = {}
# Gives the owner of a value's memory, if a checkpoint can be restored into that.
MEMORY: dict[type, Callable[[Any], Any]] = {}
# Gives the `Span` of a value's memory on the host, or None.
HOST_MEMORY: dict[type, Callable[[Any], Any]] = {}
# For a small array of exactly this type that is only data: its layout and its bytes. Else None.
GLANCES: dict[type, Callable[[Any], Any]] = {}
# Each waits until a library's devices are idle, or raises UnsaveableError.
DEVICE_WAITS: list[Callable[[], None]] = []
# Each is given a job's final variables, on every rank, and may put other values in their place.
COLLECTORS: list[Callable[[dict[str, Any]], None]] = []
# Each looks over a finished pack of a running job, and raises UnsaveableError to put it off.
VETOES: list[Callable[[Any], None]] = []
# Each writes out what a library holds back from its files. They are called before a checkpoint.
FLUSHES: list[Callable[[], None]] = []
# Each says whether a thread, pool or queue is the job's, and so is saved inside a library's loop.
OF_THE_JOB: list[Callable[[Any], bool]] = []
# Settings that have to be in place before variables are loaded: how to get each, and how to set it.
EARLY: dict[str, tuple[Callable[[], Any], Callable[[Any], object]]] = {}
# The adapters that are installed in this job for libraries whose training loop resumes.
LOOP_ADAPTERS: set[str] = set()


class UnsaveableError(Exception):
    """Some state cannot be saved. The message completes "it ...".

    If the obstacle will pass, `ready` says when another try is worth making.
    """

    def __init__(self, reason: str, ready: Callable[[], bool] | None = None) -> None:
        super().__init__(reason)
        self.ready = ready


def stored(name: str) -> Callable[[T], T]:
    """Make pickles refer to a function or class by `name`, which is part of the stored format."""

    def register(target: T) -> T:
        STORED[id(target)] = name
        _BY_NAME[name] = target
        return target

    return register


def _entry(table: dict[type, Any], kinds: tuple[type, ...]) -> Callable[[T], T]:
    def register(function: T) -> T:
        table.update(dict.fromkeys(kinds, function))
        return function

    return register


def reduces(*kinds: type) -> Callable[[T], T]:
    """Register `function(packer, value)` as the `__reduce__` of these types and their subclasses."""
    return _entry(REDUCERS, kinds)


def content_of(*kinds: type) -> Callable[[T], T]:
    """Register `function(value)`, which gives what counts when two such values are compared."""
    return _entry(CONTENTS, kinds)


def lookup(table: dict[type, T], kind: type) -> T | None:
    """The table's entry for a type, or for its nearest base class that has one."""
    return next((table[base] for base in kind.__mro__ if base in table), None)


def _import(module: str) -> None:
    name = f"jupyter_preempt.runner.{module}"
    if name not in sys.modules:
        importlib.import_module(name)


def load_tables() -> None:
    """Import the adapter of each library that is loaded, which fills the tables above.

    Where an adapter does not fit its library's version, the library's own pickling is used, and
    `fallback_warnings` says so.
    """
    for module, library in _MODULES.values():
        if library and library in sys.modules and module not in _UNFIT:
            try:
                _import(module)
            except (ImportError, AttributeError) as error:
                _UNFIT[module] = library, str(error)
    sys.modules["jupyter_preempt.runner.adapters.trackers"].register()


def fallback_warnings(saved_types: Iterable[type]) -> list[str]:
    """A warning for each library that has objects among these types, and no adapter that fits."""
    if not _UNFIT:
        return []
    modules = {f"{base.__module__}." for kind in saved_types for base in kind.__mro__}
    return [
        f"This version of {library} is not one that jupyter-preempt knows ({error}), so its objects "
        "are saved with its own pickling. If that leaves state out, the result will differ after "
        "an eviction. Install a version that docs/libraries.md lists."
        for library, error in dict(_UNFIT.values()).items()
        if any(module.startswith(f"{library}.") for module in modules)
    ]


def wait_for_devices() -> None:
    """Wait until the devices have finished their queued work. May raise `UnsaveableError`."""
    for wait in DEVICE_WAITS:
        wait()


def flush_libraries() -> None:
    """Make libraries write out what they hold back from their files."""
    for flush in FLUSHES:
        flush()


def resolve(name: str) -> Any:
    """The function or class that is `@stored` under this name. Its module is imported if need be."""
    module, library = _MODULES[name.partition(".")[0]]
    if library and library not in sys.modules:  # Its import installs the adapter, in a job.
        importlib.import_module(library)
    _import(module)
    return _BY_NAME[name]


def type_name(value: Any) -> str:
    """The name of a value's type for a message, such as `torch.Tensor`."""
    kind = type(value)
    package = str(kind.__module__).partition(".")[0].lstrip("_")
    return kind.__name__ if package in ("builtins", "main__") else f"{package}.{kind.__name__}"


def from_notebook(kind: Any) -> bool:
    """Whether a class or function was defined in the notebook, or in the job's main script."""
    return getattr(kind, "__module__", None) == "__main__"
