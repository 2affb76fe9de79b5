"""Says what keeps a library's training from resuming bit for bit, in the job and at the submit."""

from __future__ import annotations

import re
from collections.abc import Mapping
from typing import Any

AGAIN = "No checkpoint is taken inside it, so after an eviction that call starts again."
OLD_FSDP = (
    "A FullyShardedDataParallel model is saved only inside Trainer or Lightning. In your own loop, "
    "the job starts again after an eviction. Use torch.distributed.fsdp.fully_shard instead."
)
DEEPSPEED_ON_THE_CPU = (
    "DeepSpeed's CPU optimizer works its bias correction out anew after a resume, so the result "
    "may differ in its last bits. It does not without offload_optimizer."
)
OLDEST = {"transformers": (4, 52), "keras": (3, 8)}
OLD_TRANSFORMERS = f"This Trainer is older than transformers 4.52. {AGAIN} Upgrade it."
COUNTS_RIGHT = 4, 57
ACCUMULATION = (
    "Before transformers 4.57, a resumed epoch whose batches do not divide by "
    "gradient_accumulation_steps misses its last update, so the result differs. Upgrade it."
)
INIT_SCORE = f"LightGBM cannot add saved trees to an init_score. {AGAIN}"
OWN_PROCESSES = (
    f"The training runs in processes that it starts itself. {AGAIN} Use --ranks instead."
)
KERAS_DATA = (
    "With TensorFlow, tf.data, Grain or a PyDataset with workers, Keras resumes at the start of an "
    "epoch, and shuffles differently from there, so the result is not bit-identical. It is with "
    "KERAS_BACKEND=jax or torch, and arrays, a DataLoader or a PyDataset with no workers."
)

XGBOOST_SAMPLING = ("colsample_bytree", "colsample_bylevel", "colsample_bynode", "subsample")
LIGHTGBM_SAMPLING = (
    *("feature_fraction", "sub_feature", "colsample_bytree"),
    *("feature_fraction_bynode", "sub_feature_bynode", "colsample_bynode"),
)
_BAGGING = (
    *("bagging_fraction", "sub_row", "subsample", "bagging"),
    *("pos_bagging_fraction", "neg_bagging_fraction"),
)
_CHOICES = ("booster", "boosting", "boosting_type", "boost", "data_sample_strategy", "objective")
UNKNOWN = "?"  # For a setting whose value cannot be read from the code.


def version_of(library: Any) -> tuple[int, ...]:
    """A library's major and minor version."""
    return tuple(int(part) for part in re.findall(r"\d+", library.__version__)[:2])


def _is(settings: Mapping[str, Any], names: Any, neutral: float) -> list[str]:
    """Those of the named settings that are given, and differ from the `neutral` value."""

    def differs(value: Any) -> bool:
        try:
            return value is not None and float(value) != neutral
        except (TypeError, ValueError):
            return True

    return [name for name in names if differs(settings.get(name))]


def _sampling(library: str, names: list[str]) -> str | None:
    if not names:
        return None
    return (
        f"{library} does not save the random state behind {', '.join(names)}. After a resume it "
        "draws other samples, so the later trees are not bit-identical."
    )


def _choices(settings: Mapping[str, Any]) -> list[str]:
    random = ("dart", "goss", "rf", "random_forest", "rank_xendcg", "xendcg")
    return [f"{name}={settings[name]}" for name in _CHOICES if str(settings.get(name)) in random]


def xgboost(settings: Mapping[str, Any]) -> str | None:
    """A warning if these XGBoost parameters make a resume inexact, or None."""
    return _sampling("XGBoost", _is(settings, XGBOOST_SAMPLING, 1) + _choices(settings))


def lightgbm(settings: Mapping[str, Any]) -> str | None:
    """A warning if these LightGBM parameters make a resume inexact, or None."""
    if settings.get("init_score") is not None:
        return INIT_SCORE
    bags = _is(settings, ("bagging_freq", "subsample_freq"), 0) and _is(settings, _BAGGING, 1)
    switches = _is(settings, ("extra_trees", "extra_tree", "use_quantized_grad", "linear_tree"), 0)
    names = _is(settings, LIGHTGBM_SAMPLING, 1) + bags + switches + _choices(settings)
    return _sampling("LightGBM", names)
