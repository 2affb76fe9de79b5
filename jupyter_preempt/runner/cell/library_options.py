"""Saves and restores the options of libraries, as far as they differ from their defaults.

A default may depend on the version or the machine, so one that was left alone is not carried over.
"""

from __future__ import annotations

import contextlib
import functools
import sys
import warnings
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple


class _Option(NamedTuple):
    get: Callable[[], Any]
    set: Callable[[Any], object]
    default: Any


_Options = Iterator[tuple[str, _Option]]
# For each module: an attribute, or a getter and a setter, with the default.
_LISTED: dict[str, dict[str, Any]] = {
    "torch": {
        "get_float32_matmul_precision set_float32_matmul_precision": "highest",
        "backends.cudnn.enabled": True,
        "backends.cudnn.benchmark": False,
        "backends.cudnn.deterministic": False,
        "backends.cudnn.allow_tf32": True,
        "backends.cuda.matmul.allow_fp16_reduced_precision_reduction": True,
        "backends.cuda.matmul.allow_bf16_reduced_precision_reduction": True,
        "backends.cuda.matmul.allow_fp16_accumulation": False,
        "backends.cuda.flash_sdp_enabled backends.cuda.enable_flash_sdp": True,
        "backends.cuda.mem_efficient_sdp_enabled backends.cuda.enable_mem_efficient_sdp": True,
        "backends.cuda.math_sdp_enabled backends.cuda.enable_math_sdp": True,
        "backends.mha.get_fastpath_enabled backends.mha.set_fastpath_enabled": True,
        "backends.mkldnn.enabled": True,
        "backends.mkldnn.deterministic": False,
        "hub._hub_dir": None,
        "_tensor_str.PRINT_OPTS.precision": 4,
        "_tensor_str.PRINT_OPTS.threshold": 1000,
        "_tensor_str.PRINT_OPTS.edgeitems": 3,
        "_tensor_str.PRINT_OPTS.linewidth": 80,
        "_tensor_str.PRINT_OPTS.sci_mode": None,
    },
    "csv": {"field_size_limit field_size_limit": 128 << 10},
    "sys": {"get_int_max_str_digits set_int_max_str_digits": 4300},
    "PIL.Image": {"MAX_IMAGE_PIXELS": 89_478_485},
    "PIL.ImageFile": {"LOAD_TRUNCATED_IMAGES": False},
    "mpmath": {"mp.prec": 53},
}
_PRINTING = {
    "edgeitems": 3,
    "threshold": 1000,
    "floatmode": "maxprec",
    "precision": 8,
    "sign": "-",
    "suppress": False,
    "linewidth": 75,
    "nanstr": "nan",
    "infstr": "inf",
    "legacy": False,
    "formatter": None,
}
# What has been restored in this process. It is saved from then on, even if it is the default again.
_restored: set[tuple[str, str]] = set()


def _at(module: Any, path: str) -> Any:
    return functools.reduce(getattr, filter(None, path.split(".")), module)


def _listed(module: Any) -> _Options:
    for name, default in _LISTED.get(module.__name__, {}).items():
        getter, _, setter = name.partition(" ")
        owner, _, attribute = name.rpartition(".")
        with contextlib.suppress(AttributeError):  # A version without it.
            if setter:
                yield getter, _Option(_at(module, getter), _at(module, setter), default)
            else:
                place = _at(module, owner), attribute
                get, put = functools.partial(getattr, *place), functools.partial(setattr, *place)
                yield name, _Option(get, put, default)


def _of_numpy(numpy: Any) -> _Options:
    def get(name: str) -> Any:
        return numpy.get_printoptions()[name]

    def put(name: str, value: Any) -> None:
        numpy.set_printoptions(**{"formatter": get("formatter"), name: value})

    for name, default in _PRINTING.items():
        yield name, _Option(functools.partial(get, name), functools.partial(put, name), default)


def _of_pandas(pandas: Any) -> _Options:
    config = sys.modules["pandas._config.config"]

    def get(name: str) -> Any:
        table, key = config._get_root(name)  # `get_option` would warn of each outdated one.
        return table[key]

    for name, option in config._registered_options.items():
        put = functools.partial(pandas.set_option, name)
        yield name, _Option(functools.partial(get, name), put, option.defval)


_FINDERS = {**dict.fromkeys(_LISTED, _listed), "numpy": _of_numpy, "pandas": _of_pandas}
MODULES = tuple(_FINDERS)


def capture(module: Any) -> dict[str, Any]:
    """The options of one of `MODULES` that have been changed."""
    found = {}
    for name, option in _FINDERS[module.__name__](module):
        # torch refuses to read a flag that was set through its newer interface.
        with contextlib.suppress(AttributeError, RuntimeError):
            value = option.get()
            if value != option.default or (module.__name__, name) in _restored:
                found[name] = value
    return found


def restore(module: Any, saved: dict[str, Any]) -> None:
    """Set the saved options. One that this worker lacks, such as a plotting backend, is passed over."""
    for name, option in _FINDERS[module.__name__](module) if saved else ():
        if name in saved:
            _restored.add((module.__name__, name))
            with warnings.catch_warnings(), contextlib.suppress(AttributeError, ValueError):
                warnings.simplefilter("ignore")
                option.set(saved[name])
