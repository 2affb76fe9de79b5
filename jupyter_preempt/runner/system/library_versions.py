"""Whether an installed library has the inner parts that its adapter relies on.

Its source is read, so the submit can ask this of a library that the kernel has not imported.
"""

from __future__ import annotations

import ast
import functools
import importlib.util
from pathlib import Path

_LIGHTNING = {
    "trainer/trainer.py": ["Trainer.fit", "Trainer._run"],
    "loops/fit_loop.py": ["_FitLoop.on_run_start()", "_FitLoop.setup_data"],
    "loops/training_epoch_loop.py": [
        "_TrainingEpochLoop.advance(data_fetcher)",
        "_TrainingEpochLoop.on_advance_end(data_fetcher)",
    ],
    "trainer/connectors/logger_connector/logger_connector.py": ["_LoggerConnector.log_metrics"],
    "trainer/connectors/signal_connector.py": ["_SignalConnector.register_signal_handlers"],
    "utilities/combined_loader.py": ["_ModeIterator"],
}
# For each package and file: classes, functions and methods, with the arguments that they are given.
# A `|` stands between the places where different versions have a part.
_NEEDED = {
    "transformers": {
        "trainer.py": [
            *("Trainer.train", "Trainer._inner_training_loop", "Trainer.get_batch_samples"),
            *("Trainer._load_rng_state", "Trainer._load_from_checkpoint"),
            *("Trainer._load_optimizer_and_scheduler", "Trainer.set_initial_training_values"),
            *("TrainerState", "get_last_checkpoint", "deepspeed_load_checkpoint"),
            "compare_trainer_and_checkpoint_args|Trainer.compare_trainer_and_checkpoint_args",
        ],
        "trainer_callback.py": [
            "CallbackHandler.on_train_begin(args, state, control)",
            "CallbackHandler.on_log(args, state, control, logs)",
            "TrainerState.save_to_json(json_path)",
            "TrainerState.compute_steps(args, max_steps)",
            "TrainerState.init_training_references(trainer, max_steps, epochs, trial)",
        ],
    },
    "lightning": {f"pytorch/{file}": parts for file, parts in _LIGHTNING.items()},
    "pytorch_lightning": _LIGHTNING,
    "accelerate": {
        "data_loader.py": [
            *("DataLoaderAdapter", "DataLoaderShard.__iter__()", "DataLoaderDispatcher.__iter__()"),
        ],
        "utils/operations.py": ["ConvertOutputsToFp32"],
    },
    "keras": {"src/trainers/epoch_iterator.py": ["EpochIterator._enumerate_iterator()"]},
    "joblib": {"parallel.py": ["Parallel._get_outputs", "Parallel._get_sequential_output"]},
    "xgboost": {"training.py": ["train"], "callback.py": ["CallbackContainer"]},
    "lightgbm": {"engine.py": ["train"]},
}


@functools.cache
def misfit(package: str) -> str | None:
    """The first part that a package's adapter needs and the package lacks, or None."""
    spec = importlib.util.find_spec(package) if package in _NEEDED else None
    if not spec or not spec.origin:
        return None
    for name, parts in _NEEDED[package].items():
        file = Path(spec.origin).parent / name
        tree = ast.parse(file.read_bytes() if file.exists() else "")
        for part in parts:
            if not any(_has(tree, place) for place in part.split("|")):
                return part.partition("|")[0]
    return None


def _bound_by(node: ast.AST) -> list[str]:
    if isinstance(node, ast.ImportFrom):
        return [alias.asname or alias.name for alias in node.names]
    return [getattr(node, "name", "")]


def _has(tree: ast.AST, part: str) -> bool:
    path, is_called, listed = part.rstrip(")").partition("(")
    node = tree
    for name in path.split("."):
        named = [child for child in getattr(node, "body", ()) if name in _bound_by(child)]
        if not named:
            return False
        node = named[-1]
    if not is_called or not isinstance(node, ast.FunctionDef):
        return not is_called
    given, taken = len(listed.split(",")) if listed else 0, len(node.args.args) - 1
    return taken - len(node.args.defaults) <= given and (given <= taken or bool(node.args.vararg))


def describe(package: str) -> str | None:
    """A warning for the user if the package's adapter does not fit its version, or None."""
    if not (part := misfit(package)):
        return None
    return (
        f"This version of {package} has no `{part}`, which jupyter-preempt relies on. After an "
        "eviction, its training starts again. Install a version that docs/libraries.md lists."
    )
