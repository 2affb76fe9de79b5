"""Saves and restores settings that live in the process, such as torch's default dtype or logging."""

from __future__ import annotations

import collections
import contextlib
import decimal
import functools
import logging
import os
import sys
import warnings
from collections.abc import Callable, Mapping
from typing import Any

from ..adapters import autocast_state, trackers
from ..state import log_handlers, rng
from ..system.import_hooks import when_imported
from . import library_options

_LOG_FILES = "log files"
_BACKWARD_ORDER = "backward order"
_OPTIONS = "options of "  # Before the name of a module.


def _torch_get(torch: Any) -> dict[str, Any]:
    return {
        "grad": torch.is_grad_enabled(),
        "dtype": str(torch.get_default_dtype()).removeprefix("torch."),
        "deterministic": torch.are_deterministic_algorithms_enabled(),
        "warn_only": torch.is_deterministic_algorithms_warn_only_enabled(),
        "anomaly": torch.is_anomaly_enabled(),
        "gpu": torch.cuda.current_device() if torch.cuda.is_initialized() else 0,
        "gpu seed": (rng.pending_gpu_seed() or [torch.initial_seed()])[0],
        "next_hook": torch.utils.hooks.RemovableHandle.next_id,
        "autocast": autocast_state.capture(torch),
    }


def choose_gpu(state: dict[str, Any]) -> None:
    """Make the saved GPU torch's current one, if this machine has it."""
    cuda = sys.modules["torch"].cuda
    if 0 < state.get("gpu", 0) < cuda.device_count():
        cuda.set_device(state["gpu"])


def _torch_set(torch: Any, state: dict[str, Any]) -> None:
    current = _torch_get(torch)
    torch.set_grad_enabled(state["grad"])
    torch.set_default_dtype(getattr(torch, state["dtype"]))
    torch.set_anomaly_enabled(state["anomaly"])
    autocast_state.restore(torch, state.get("autocast", {}))
    choose_gpu(state)
    if "gpu seed" in state:  # Where CUDA had started, its generators are restored after this.
        torch.cuda.manual_seed_all(state["gpu seed"])
    # A new hook must not take the key of one that was restored.
    torch.utils.hooks.RemovableHandle.next_id = max(current["next_hook"], state["next_hook"])
    # This one imports the compiler, which takes seconds.
    if any(current[key] != state[key] for key in ("deterministic", "warn_only")):
        torch.use_deterministic_algorithms(state["deterministic"], warn_only=state["warn_only"])


def _style_get(matplotlib: Any) -> dict[str, Any]:
    current, usual = dict.items(matplotlib.rcParams), matplotlib.rcParamsDefault
    changed = {
        k: v for k, v in current if k not in ("backend", "interactive") and v != usual.get(k)
    }
    plain = (str, int, float, list, tuple, type(None))
    return {k: v if type(v) in plain else getattr(v, "value", str(v)) for k, v in changed.items()}


def _logging_get(module: Any) -> dict[str, Any]:
    def handlers(logger: logging.Logger) -> list[tuple[Any, ...]]:
        return [
            (target, handler.level, *_format_of(handler))
            for handler in logger.handlers
            if (target := _target_of(handler))
        ]

    loggers = {"": logging.root, **logging.root.manager.loggerDict}
    # A library sets up its own logger when it is imported.
    libraries = set(sys.modules) - {"__main__"} | {"IPKernelApp"}
    return {
        name: (logger.level, logger.propagate, handlers(logger))
        for name, logger in loggers.items()
        if isinstance(logger, logging.Logger)
        and name.partition(".")[0] not in libraries
        and (logger.level or logger.handlers)
    }


def _format_of(handler: logging.Handler) -> tuple[Any, ...]:
    formatter = handler.formatter or logging.Formatter()
    style = {"StrFormatStyle": "{", "StringTemplateStyle": "$"}.get(type(formatter._style).__name__)
    return formatter._fmt, formatter.datefmt, style or "%"


def _target_of(handler: logging.Handler) -> tuple[str, str] | None:
    if type(handler) is logging.StreamHandler and not log_handlers.file_of(handler):
        return "stream", "stdout" if handler.stream is sys.stdout else "stderr"
    return None


def _logging_set(module: Any, state: dict[str, Any]) -> None:
    for name, (level, propagate, handlers) in state.items():
        logger = logging.getLogger(name)
        logger.setLevel(level)
        logger.propagate = propagate
        # Only older checkpoints have files here.
        files = {os.path.abspath(target) for (kind, target), *_ in handlers if kind == "file"}
        for old in [
            h for h in logger.handlers if _target_of(h) or log_handlers.file_of(h) in files
        ]:
            logger.removeHandler(old)
            old.close()
        for (kind, target), threshold, *form in handlers:
            handler: logging.Handler = (
                logging.FileHandler(target)
                if kind == "file"
                else logging.StreamHandler(getattr(sys, target))
            )
            handler.setLevel(threshold)
            handler.setFormatter(logging.Formatter(*form))
            logger.addHandler(handler)


def _filters_get(module: Any) -> list[tuple[Any, ...]]:
    return [
        (
            action,
            getattr(text, "pattern", text),
            kind.__name__,
            getattr(where, "pattern", where),
            line,
        )
        for action, text, kind, where, line in warnings.filters
        if isinstance(kind, type) and kind.__module__ == "builtins"
    ]


def _filters_set(module: Any, state: list[tuple[Any, ...]]) -> None:
    for action, text, kind, where, line in reversed(state):
        warnings.filterwarnings(
            action, text or "", getattr(sys.modules["builtins"], kind), where or "", line
        )


_KERAS_STATE = "keras.src.backend.common.global_state"


def _keras_get(keras: Any) -> dict[str, Any]:
    shared = vars(sys.modules[_KERAS_STATE].GLOBAL_STATE_TRACKER)
    generator = shared.get("global_seed_generator")
    return {
        "names": dict(shared.get("object_name_uids") or {}),
        "seed": shared.get("global_random_seed"),
        "generator": keras.ops.convert_to_numpy(generator.state).tolist() if generator else None,
        "floats": keras.config.floatx(),
        "policy": keras.config.dtype_policy().name,
    }


def _keras_set(keras: Any, state: dict[str, Any]) -> None:
    keras.config.set_floatx(state["floats"])
    keras.config.set_dtype_policy(state["policy"])
    shared = vars(sys.modules[_KERAS_STATE].GLOBAL_STATE_TRACKER)
    generator = keras.random.SeedGenerator(0) if state["generator"] else None
    if generator:
        generator.state.assign(state["generator"])
    shared.update(global_seed_generator=generator, global_random_seed=state["seed"])
    shared["object_name_uids"] = collections.defaultdict(int, state["names"])


def _jax_get(jax: Any) -> dict[str, Any]:
    names = ("jax_enable_x64", "jax_default_matmul_precision", "jax_default_prng_impl")
    return {name: jax.config.values[name] for name in names if name in jax.config.values}


def _jax_set(jax: Any, state: dict[str, Any]) -> None:
    for name, value in state.items():
        jax.config.update(name, value)


_SETTINGS: dict[str, tuple[Callable[[Any], Any], Callable[[Any, Any], object]]] = {
    "torch": (_torch_get, _torch_set),
    "numpy": (lambda numpy: numpy.geterr(), lambda numpy, state: numpy.seterr(**state)),
    "sklearn": (lambda sk: sk.get_config(), lambda sk, state: sk.set_config(**state)),
    "matplotlib": (_style_get, lambda matplotlib, state: matplotlib.rcParams.update(state)),
    "keras": (_keras_get, _keras_set),
    "jax": (_jax_get, _jax_set),
    "mlflow": (trackers.mlflow_get, trackers.mlflow_set),
    "wandb": (trackers.wandb_get, trackers.wandb_set),
    "logging": (_logging_get, _logging_set),
    "warnings": (_filters_get, _filters_set),
    "decimal": (lambda _: decimal.getcontext().copy(), lambda _, state: decimal.setcontext(state)),
    "sys": (lambda _: sys.getrecursionlimit(), lambda _, limit: sys.setrecursionlimit(limit)),
}

# Settings whose default depends on the machine, or which cannot always be read back. Each is
# saved only where the job's code calls its setter.
_ON_REQUEST: dict[str, tuple[str, str]] = {
    "set_num_threads": ("torch", "get_num_threads"),
    "set_float32_matmul_precision": ("torch", "get_float32_matmul_precision"),
    "set_default_device": ("torch", "get_default_device"),
}


def setters_among(called: set[str]) -> list[str]:
    """Those of these function names whose setting is saved only if the code calls them."""
    return sorted(called.intersection(_ON_REQUEST))


def capture(called: set[str], with_log_files: bool = True) -> dict[str, Any]:
    """The current settings. `called` names the functions that the code calls.

    They are plain values, but for the log files, which are opened when they are unpickled.
    """
    state: dict[str, Any] = {_LOG_FILES: log_handlers.Attached(True)} if with_log_files else {}
    for name, (get, _) in _SETTINGS.items():
        with contextlib.suppress(KeyError, AttributeError):  # Not loaded, or a version without it.
            state[name] = get(sys.modules[name])
    for module in filter(sys.modules.__contains__, library_options.MODULES):
        with contextlib.suppress(KeyError, AttributeError):
            if options := library_options.capture(sys.modules[module]):
                state[_OPTIONS + module] = options
    for setter, (module, getter) in _ON_REQUEST.items():
        if setter in called and module in sys.modules:
            with contextlib.suppress(AttributeError, RuntimeError):
                value = getattr(sys.modules[module], getter)()
                state[setter] = value if isinstance(value, int) else str(value)
    return state


def capture_backward_order(called: set[str]) -> dict[str, Any]:
    """One more setting for a checkpoint of a job on a GPU: see `backward_order`."""
    torch = sys.modules.get("torch")
    if not (torch and torch.cuda.is_initialized()):
        return {}
    from ..adapters.torch import backward_order

    lead = backward_order.capture(is_expected="grad" in called)
    return {} if lead is None else {_BACKWARD_ORDER: lead}


def restore(state: Mapping[str, Any]) -> None:
    """Apply saved settings. Those of a library that is not loaded yet are applied when it is."""
    for name, value in state.items():
        if name == _LOG_FILES:
            continue
        if name == _BACKWARD_ORDER:
            from ..adapters.torch import backward_order

            backward_order.restore(value)
            continue
        module = _ON_REQUEST[name][0] if name in _ON_REQUEST else name.removeprefix(_OPTIONS)
        when_imported(module, functools.partial(_apply, module, name, value))


def _apply(module: str, name: str, value: Any) -> None:
    if name in _ON_REQUEST:
        getattr(sys.modules[module], name)(value)
    elif name.startswith(_OPTIONS):
        library_options.restore(sys.modules[module], value)
    else:
        _SETTINGS[name][1](sys.modules[module], value)
