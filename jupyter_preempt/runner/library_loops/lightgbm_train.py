"""Resumes LightGBM's `train`, which its scikit-learn classes call too, from the saved trees."""

from __future__ import annotations

import contextlib
import inspect
from typing import Any

import lightgbm

from ..adapters import exactness, lightgbm_state
from ..adapters.patching import replaced, wrap
from ..cell.trainings import Training
from .tracking import training


class _Loop:
    """A callback that runs before all others."""

    before_iteration = True
    order = -1e9

    def __init__(self, run: Training, callbacks: list[Any], rounds: int) -> None:
        self._run = run
        self._callbacks = callbacks
        self._rounds = rounds
        self._began: int | None = run.place[0] if run.place else None
        self._anchored = False

    def note_callback(self, real: Any, *args: Any, **keywords: Any) -> Any:
        self._callbacks.append(real(*args, **keywords))
        return self._callbacks[-1]

    def environment(self, real: Any, **given: Any) -> Any:
        """Make a `CallbackEnv` with the original first round, or callbacks would start afresh."""
        if self._began is None:
            self._began = given["begin_iteration"]
        if results := given["evaluation_result_list"]:
            self._run.log({f"{result[0]}-{result[1]}": float(result[2]) for result in results})
        return real(**{**given, "begin_iteration": self._began})

    def __call__(self, env: Any) -> None:
        if not self._anchored:
            self._anchored = True
            if self._run.place:
                env.params["num_iterations"] = self._rounds
                env.model.reset_parameter({"num_iterations": self._rounds})
            self._run.warn(exactness.lightgbm(env.params))
            self._run.anchor(env.model, self._callbacks, env.params)
        before = dict(env.params)
        self._run.step([self._began, env.iteration], lambda: env.model.model_to_string(-1))
        if changed := {key: value for key, value in env.params.items() if before.get(key) != value}:
            env.model.reset_parameter(changed)


def _train(real: Any, *args: Any, **keywords: Any) -> Any:
    with training("LightGBM") as run, contextlib.ExitStack() as stack:
        if not run.tracked:
            return real(*args, **keywords)
        call = inspect.signature(real).bind(*args, **keywords)
        given = call.arguments
        if getattr(given["train_set"], "init_score", None) is not None:
            run.warn(exactness.INIT_SCORE)
            return real(*args, **keywords)
        aliases = lightgbm.basic._ConfigAliases.get("num_iterations")
        named = [name for name in ("num_iterations", *sorted(aliases)) if name in given["params"]]
        rounds = given["params"][named[0]] if named else given.get("num_boost_round", 100)
        callbacks = list(given.get("callbacks") or ())
        loop = _Loop(run, list(callbacks), rounds)
        run.total = rounds
        given["callbacks"] = [loop, *callbacks]
        stack.enter_context(replaced(lightgbm.callback, "CallbackEnv", loop.environment))
        stack.enter_context(replaced(lightgbm.callback, "early_stopping", loop.note_callback))
        if run.place:
            others = {key: value for key, value in given["params"].items() if key not in aliases}
            given["params"] = {**others, "num_iterations": rounds - (run.place[1] - run.place[0])}
            given["init_model"] = lightgbm.Booster(model_str=run.carried)
            # The saved trees need the raw data, and leave scores that no later training must see.
            valid = given.get("valid_sets") or []
            for data in (given["train_set"], *(valid if isinstance(valid, list) else [valid])):
                lightgbm_state.take_apart(data)
                stack.callback(lightgbm_state.take_apart, data)
        return real(*call.args, **call.kwargs)


def install() -> None:
    wrap(lightgbm.engine, "train", _train)
    lightgbm.train = lightgbm.sklearn.train = lightgbm.engine.train
