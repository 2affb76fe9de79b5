"""What the user should know about the libraries that train in a job, as far as its text shows."""

from __future__ import annotations

import ast
import contextlib
import inspect
import os
import re
import sys
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from typing import Any

from ..formats.bundle import BundleManifest
from ..formats.errors import PreemptError
from ..model.spec import Spec
from ..runner.adapters import exactness
from ..runner.checkpointing import load_adapters
from ..runner.rewrite import names
from ..runner.system import library_versions

_ADAPTED = {"transformers", "lightning", "pytorch_lightning", "keras", "xgboost", "lightgbm"}
_BUILT_ON = {
    **{
        name: ["transformers", "accelerate"]
        for name in ("transformers", "trl", "sentence_transformers")
    },
    "tensorflow": ["keras"],
}
_OF_A_LAUNCHER = "'(RANK|LOCAL_RANK|WORLD_SIZE)'"
_ASKS_FOR_A_LAUNCHER = re.compile(
    rf"(os\.)?(environ\.get|getenv)\({_OF_A_LAUNCHER}|{_OF_A_LAUNCHER} (not )?in "
)
_JOINS_RANKS = {"init_process_group", "init_device_mesh", "Accelerator", "PartialState", "Fabric"}
_STARTS_PROCESSES = {"notebook_launcher", "spawn", "start_processes"}
# These run a training many times, or in other processes, within one call.
_SEARCHES = {"cross_val_score", "cross_validate", "cross_val_predict", "hyperparameter_search"}
_SEARCHES |= {"GridSearchCV", "RandomizedSearchCV", "optimize", "cv"}


class LibraryNotes:
    """Reads from a job's code and values how it uses training libraries."""

    def __init__(
        self, trees: Sequence[ast.AST], imports: Collection[str], values: Iterable[Any] = ()
    ) -> None:
        self._nodes = [node for tree in trees for node in ast.walk(tree)]
        self._imports = set(imports)
        self._values = list(values)
        self._called = {names.callee_name(n) for n in self._nodes if isinstance(n, ast.Call)}
        self._called |= {type(value).__name__ for value in self._values}
        self._settings = self._read_settings()

    def _read_settings(self) -> list[dict[str, Any]]:
        """Each call's keywords and each dict, with the settings that the job's values hold."""
        found = list(map(_settings_in_code, self._nodes))
        for value in self._values:
            library = type(value).__module__.partition(".")[0]
            with contextlib.suppress(TypeError, AttributeError):
                found.append(value if type(value) is dict else {})
                if library in ("xgboost", "lightgbm", "transformers"):
                    found.append({**vars(value), **(vars(value).get("kwargs") or {})})
                    found.append(vars(value).get("_other_params") or {})
                    found.append(vars(vars(value)["args"]) if "args" in vars(value) else {})
        return [settings for settings in found if settings]

    def _can_run_alone(self) -> bool:
        """Whether the code asks if a launcher has started it, and joins other ranks only in an `if`."""
        joins = {
            n
            for n in self._nodes
            if isinstance(n, ast.Call) and names.callee_name(n) in _JOINS_RANKS
        }
        branches = (node for node in self._nodes if isinstance(node, ast.If))
        is_always_run = joins - {
            inner
            for node in branches
            if "__name__" not in ast.unparse(node.test)
            for inner in ast.walk(node)
        }
        questions = (ast.unparse(n) for n in self._nodes if isinstance(n, ast.Call | ast.Compare))
        return not is_always_run and any(map(_ASKS_FOR_A_LAUNCHER.match, questions))

    def _given(self, key: str) -> list[Any]:
        values = (settings.get(key) for settings in self._settings)
        return [v for v in values if isinstance(v, str | int | dict | list | ast.AST) and v]

    @property
    def train(self) -> bool:
        """Whether a library whose loop resumes is asked to train."""
        adapted = self._imports & (_ADAPTED | _BUILT_ON.keys() | load_adapters.registered().keys())
        return bool(adapted and self._called & {"fit", "train"})

    @property
    def _starts_processes(self) -> bool:
        strategies = " ".join(map(str, self._given("strategy")))
        own = any(kind in strategies for kind in ("ddp_spawn", "ddp_fork", "ddp_notebook"))
        return own or bool(
            self._called & _STARTS_PROCESSES and self._imports & {"torch", "accelerate"}
        )

    def notes(self, is_alone: bool, env: Mapping[str, str | None]) -> list[str]:
        """Warn of each use of a library that would not resume exactly."""
        found: list[str | None] = [exactness.OWN_PROCESSES if self._starts_processes else None]
        if self._called & {"FSDP", "FullyShardedDataParallel"}:
            found.append(exactness.OLD_FSDP)
        if not self.train:
            return list(filter(None, found))
        for name, ask in (("xgboost", exactness.xgboost), ("lightgbm", exactness.lightgbm)):
            if name in self._imports:
                found += [next(filter(None, map(ask, self._settings)), None)]
        for package in sorted(self._imports):
            found += map(library_versions.describe, _BUILT_ON.get(package, [package]))
        found += map(_trains_by_itself, self._values)
        if self._imports & {"keras", "tensorflow"} and self._keras_shuffles_unseen(env):
            found.append(exactness.KERAS_DATA)
        found += self._version_notes()
        found += [
            f"`{name}` runs several trainings in one call. After an eviction, that call starts "
            "again. Write the loop in the cell to keep the trainings that have ended."
            for name in sorted(self._called & _SEARCHES)
            if not is_alone
        ]
        return list(filter(None, found))

    def _version_notes(self) -> Iterator[str]:
        accumulates = any(n != 1 for n in self._given("gradient_accumulation_steps"))
        for name in sorted(self._imports & exactness.OLDEST.keys() & sys.modules.keys()):
            version = exactness.version_of(sys.modules[name])
            if version < exactness.OLDEST[name]:
                yield f"This kernel's {name} is too old. {exactness.AGAIN} Upgrade it."
            elif name == "transformers" and version < exactness.COUNTS_RIGHT and accumulates:
                yield exactness.ACCUMULATION

    def _keras_shuffles_unseen(self, env: Mapping[str, str | None]) -> bool:
        keras = sys.modules.get("keras")
        named = self._given("KERAS_BACKEND") or [{**os.environ, **env}.get("KERAS_BACKEND")]
        backend = named[0] or (keras and keras.backend.backend())
        workers = any(count != 1 for count in self._given("workers"))
        return (
            backend not in ("jax", "torch")
            or workers
            or bool(self._imports & {"tensorflow", "grain"})
        )

    def settle_ranks(self, spec: Spec, manifest: BundleManifest) -> int:
        """Return the number of processes for each node, and note in the manifest how they cooperate."""
        trainer = self.train and not self._imports.isdisjoint(
            {"transformers", "lightning", "pytorch_lightning", "trl", "sentence_transformers"}
        )
        joins = (trainer or self._called & _JOINS_RANKS) and not self._starts_processes
        if spec.nodes > 1 and not (joins or spec.ranks):
            raise PreemptError(
                "With --nodes this code would run once on each node, and nothing in it makes them "
                "work together. Call torch.distributed.init_process_group() and wrap the model in "
                "DistributedDataParallel, or use Accelerate, Trainer or Lightning. If it does "
                "that out of sight, give --ranks."
            )
        manifest.ranks_work_together = bool(joins)
        manifest.has_a_rank_for_each_gpu = bool(
            joins and not spec.ranks and not self._given("device_map")
        )
        manifest.joins_ranks = bool(
            joins
            and self._called & {"init_process_group", "init_device_mesh"}
            and not self._can_run_alone()
        )
        return spec.ranks or (
            spec.gpus.count if manifest.has_a_rank_for_each_gpu and spec.gpus else 1
        )


def _settings_in_code(node: ast.AST) -> dict[str, Any]:
    """A call's keywords, a dict's items, or the one item of `params["key"] = value`."""
    pairs: list[tuple[Any, Any]] = []
    if isinstance(node, ast.Call):
        pairs = [(word.arg, word.value) for word in node.keywords]
    elif isinstance(node, ast.Dict):
        keys = (getattr(key, "value", None) for key in node.keys)
        pairs = list(zip(keys, node.values, strict=True))
    elif isinstance(node, ast.Assign) and isinstance(node.targets[0], ast.Subscript):
        pairs = [(getattr(node.targets[0].slice, "value", None), node.value)]
    return {key: getattr(value, "value", exactness.UNKNOWN) for key, value in pairs}


def _trains_by_itself(value: Any) -> str | None:
    """Warn if a subclass of `Trainer` has a loop of its own, as TRL's `PPOTrainer` has."""
    kinds = (value if isinstance(value, type) else type(value)).__mro__
    if not any(
        (kind.__module__, kind.__name__) == ("transformers.trainer", "Trainer") for kind in kinds
    ):
        return None
    for kind in kinds:
        if "train" not in vars(kind):
            continue
        code = getattr(inspect.unwrap(vars(kind)["train"]), "__code__", None)
        if kind.__module__ in ("transformers.trainer", "__main__") or not code:
            break
        if "super" not in code.co_names:
            return f"`{kind.__name__}.train` has a loop of its own. {exactness.AGAIN}"
    return None
