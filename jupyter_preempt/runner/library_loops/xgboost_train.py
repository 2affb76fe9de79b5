"""Resumes XGBoost's `train`, which its scikit-learn classes call too, by skipping the done rounds."""

from __future__ import annotations

import contextlib
import inspect
import json
import sys
from typing import Any

import xgboost

from ..adapters import exactness
from ..adapters.patching import replaced, wrap
from ..cell.trainings import Training
from .tracking import training


class _Loop:
    """The hooks into one call of `train`."""

    def __init__(self, run: Training) -> None:
        self._run = run
        self._first = run.place or 0
        self._callbacks: Any = None
        self._booster: Any = None

    def before_training(self, real: Any, callbacks: Any, booster: Any) -> Any:
        if self._callbacks is None:
            self._callbacks, self._booster = callbacks, booster
            self._run.anchor(booster, callbacks)
        return real(callbacks, booster)

    def before_iteration(self, real: Any, callbacks: Any, booster: Any, n: int, *data: Any) -> Any:
        if callbacks is self._callbacks:
            if n < self._first:
                return False
            resumes = self._run.place is not None
            self._run.step(n, booster.__getstate__)
            if resumes:
                booster.__setstate__(self._run.carried)
        return real(callbacks, booster, n, *data)

    def update(self, real: Any, booster: Any, data: Any, iteration: int, fobj: Any = None) -> None:
        if booster is not self._booster or iteration >= self._first:
            real(booster, data, iteration, fobj)

    def after_iteration(self, real: Any, callbacks: Any, booster: Any, n: int, *data: Any) -> Any:
        if callbacks is not self._callbacks:
            return real(callbacks, booster, n, *data)
        if n < self._first:
            return False
        stop = real(callbacks, booster, n, *data)
        if n == self._first:
            self._run.warn(exactness.xgboost(_settings(json.loads(booster.save_config()))))
        history = callbacks.history.items()
        self._run.log({f"{of}-{name}": v[-1] for of, each in history for name, v in each.items()})
        return stop


def _settings(config: Any) -> dict[str, Any]:
    found = {"booster": "dart"} if config.get("name") == "dart" else {}
    for key, value in config.items():
        found.update(_settings(value) if isinstance(value, dict) else {key: value})
    return found


def _train(real: Any, *args: Any, **keywords: Any) -> Any:
    with training("XGBoost") as run, contextlib.ExitStack() as stack:
        if run.tracked:
            given = inspect.signature(real).bind_partial(*args[:3]).arguments
            run.total = {**given, **keywords}.get("num_boost_round", 10)
            loop, callbacks = _Loop(run), xgboost.callback.CallbackContainer
            for name in ("before_training", "before_iteration", "after_iteration"):
                stack.enter_context(replaced(callbacks, name, getattr(loop, name)))
            stack.enter_context(replaced(xgboost.Booster, "update", loop.update))
        return real(*args, **keywords)


def install() -> None:
    wrap(xgboost.training, "train", _train)
    for name in {"xgboost", "xgboost.sklearn"} & sys.modules.keys():
        vars(sys.modules[name])["train"] = xgboost.training.train
