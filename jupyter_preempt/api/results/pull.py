"""Downloads and loads a job's results. Only here is anything unpickled that a worker wrote."""

from __future__ import annotations

import contextlib
import functools
import os
import sys
import time
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from types import ModuleType
from typing import Any

import cloudpickle

from ...capture.dataflow.effects import is_trainable
from ...capture.kernel import recorder
from ...capture.kernel.history import History
from ...formats.atomic_files import replacing
from ...formats.checkpoints import FINAL, Checkpoint
from ...formats.errors import DamagedFileError, PreemptError
from ...formats.pieces import DamagedError, Pieces
from ...formats.secrets import Secrets
from ...model import records
from ...model.disks import DiskError, writing_to
from ...model.records import JobRecord, changed
from ...model.suggest import did_you_mean
from ...runner.cell.display import is_a_stand_in
from ...runner.devices.outline import near
from ...runner.devices.parts import is_a
from ...runner.resume import checkpoint_variables
from ...runner.resume.checkpoint_variables import CheckpointVariables
from ...runner.state import groups, results
from ...runner.state.packing import Packer, Packing
from ...runner.state.reducers import Missing
from ...runner.state.registry import UnsaveableError
from ...runner.state.selection import Selection
from ...runner.state.unpacking import Purpose, Unpacking
from ...store.jobs import JobFolder, Store
from ...store.salvage import Guessed
from ..lifecycle.refresh import catch_up
from ..targets.trust import has_been_with_a_stranger
from . import training_states
from .artifacts import inside, write_artifacts
from .fetching import PiecesOnDemand
from .guarded.guard import Guard
from .guarded.reports import report, set_aside
from .guarded.unpacker import GuardedUnpacker
from .random_states import states_to_go_on_from
from .source import Source, StoreUnwritableError, in_a_temporary_folder, in_the_store

_TRIES = 10
_ELSEWHERE = "pull from a folder on another disk"
_BY_NAME = "In a notebook, variables that you name are pulled all the same."


@dataclass
class Pulled:
    """The variables and files that a pull has fetched, and what the user should know."""

    variables: dict[str, Any] = field(default_factory=dict)
    files: list[Path] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    random: dict[str, Any] = field(default_factory=dict)  # The states that a model was left with.

    def as_text(self, job: str) -> str:
        """List the variables and files for the user."""
        shown = [os.path.relpath(path) for path in self.files]
        more = f" and {len(shown) - 20} more" if len(shown) > 20 else ""
        lines = []
        if self.variables:
            lines.append(f"Variables: {', '.join(self.variables)}")
        if shown:
            lines.append(f"Files: {', '.join(shown[:20])}{more}")
        title = f"Pulled from job {job}:" if lines else f"Job {job} left nothing to pull."
        return "\n  ".join([title, *lines])


@dataclass(frozen=True)
class _Request:
    names: Sequence[str]
    namespace: dict[str, Any] | None
    into: Path
    is_guarded: bool


def _needs_a_guard(store: Store, job: JobRecord) -> bool:
    with contextlib.suppress(DamagedFileError):
        is_a_strangers = job.is_imported or job.spec.is_a_strangers
        # A record that is guessed may be an imported job's, which has no `job.py`.
        is_unknown = isinstance(job, Guessed) and not store.folder(job.id).bundle.program.exists()
        return is_a_strangers or is_unknown or has_been_with_a_stranger(store, job)
    return True


def _checkpoint(source: Source) -> Checkpoint:
    """Download and verify a job's results, or else its last safe checkpoint."""
    job, checkpoints = source.job, source.folder.checkpoints
    if job.state == records.SUCCEEDED or checkpoints.path(FINAL).exists():
        source.download(FINAL)
        try:
            return checkpoints.verified(FINAL)
        except DamagedError as error:
            source.refuse_if_untraceable()
            raise PreemptError(
                f"The results of job {job.name} are damaged: {error}. `preempt resume {job.id}` "
                "makes them again from its last checkpoint."
            ) from None
    for name in checkpoints.names():
        source.download(name)
        with contextlib.suppress(DamagedError):
            return checkpoints.verified(name)
    source.refuse_if_untraceable()
    if checkpoints.names():
        raise DamagedError(f"No checkpoint of job {job.name} could be fetched whole. Try again.")
    advice = (
        f"Wait for it with `preempt wait {job.id}`."
        if job.active
        else f"See `preempt why {job.id}`."
    )
    raise PreemptError(
        f"Job {job.name} has no results yet, and no safe checkpoint: its state is {job.state}. "
        f"{advice}"
    )


def pull(
    store: Store,
    job_id: str,
    names: Sequence[str],
    namespace: dict[str, Any] | None,
    into: Path,
    trust: bool = False,
) -> Pulled:
    """Load variables, and write the artifacts under `into`.

    The functions and classes among them get `namespace` as their globals, which gains what they
    need and it lacks. With no `namespace`, they get a namespace of their own. Without `trust`, a rented
    machine's results are loaded under a guard.
    """
    catch_up(store, [store.read_or_salvage(job_id)])
    for tries_left in reversed(range(_TRIES)):
        job = store.read_or_salvage(job_id)
        try:
            request = _Request(names, namespace, into, not trust and _needs_a_guard(store, job))
            pulled = _pull_with_room(store, job, functools.partial(_pull, request=request))
            break
        except (DamagedError, FileNotFoundError):  # A running job prunes what is being read.
            if not (job.active and tries_left):
                raise
            time.sleep(0.2)
    # This only makes the advice better that a later submit gives.
    with contextlib.suppress(OSError, DamagedFileError), store.holding(job_id) as job:
        store.write(changed(job, pulled=sorted({*job.pulled, *pulled.variables})))
    return pulled


def _pull_with_room(store: Store, job: JobRecord, work: Callable[[Source], Pulled]) -> Pulled:
    with contextlib.suppress(StoreUnwritableError):
        return work(in_the_store(store, job))
    with in_a_temporary_folder(store, job) as source:
        return work(source)


def _pull(source: Source, request: _Request) -> Pulled:
    checkpoints = source.folder.checkpoints
    newest = [FINAL] if checkpoints.path(FINAL).exists() else checkpoints.names()[:1]
    if request.names and newest and (source.job.state != records.SUCCEEDED or newest == [FINAL]):
        with contextlib.suppress(DamagedError):  # An older one may be whole.
            pieces = PiecesOnDemand(source, newest[0])
            return _pull_from(source, checkpoints.manifest(newest[0]), pieces, request)
    return _pull_from(source, _checkpoint(source), checkpoints.pieces, request)


def _pull_from(source: Source, checkpoint: Checkpoint, pieces: Pieces, request: _Request) -> Pulled:
    names, namespace, into = request.names, request.namespace, request.into
    job, folder = source.job, source.folder
    pulled = Pulled(notes=list(source.notes))
    is_final = job.state == records.SUCCEEDED or "groups" in checkpoint.details
    if recorder.active:
        History.of(recorder.active)  # So that classes which the kernel has already are recognised.
    namespace = {"__name__": "__main__"} if namespace is None else namespace
    if is_final:
        pulled.notes += [job.message] if job.state == records.FAILED else []
        wanted = _names_to_load(job, checkpoint, names, pulled.notes)
    else:
        state = records.CANCELLED if job.is_halted else job.state
        state = "unfinished" if isinstance(job, Guessed) else state
        which = "last safe" if source.is_in_the_store else "newest"
        pulled.notes.append(
            f"Job {job.name} is {state}. This is its {which} checkpoint, of step {checkpoint.step}."
        )

    has_own_code = folder.bundle.program.exists()  # An imported job's code is not the user's.
    guard = None
    if request.is_guarded and checkpoint.packs:
        guard = Guard(folder.bundle if has_own_code else None)

    def unpacking_into(space: dict[str, Any], **how: Any) -> Unpacking:
        return Unpacking(
            space,
            Purpose.PULL,
            Secrets(source.secrets),
            definitions=[recorder.active.shell.user_ns] if recorder.active else [],
            reader=functools.partial(GuardedUnpacker, guard) if guard else None,
            **how,
        )

    def load(space: dict[str, Any], notes: list[str], **how: Any) -> dict[str, Any]:
        unpacking = unpacking_into(space, **how)
        if is_final:
            loaded = results.load(checkpoint, pieces, wanted, unpacking)
        elif checkpoint.packs and (names or not folder.bundle.manifest().command):
            found = checkpoint_variables.load(checkpoint, pieces, unpacking)
            refused = set_aside(found.variables, guard)
            loaded = _chosen_variables(
                job, folder, found, [n for n in names if n not in refused], unpacking
            )
            loaded |= {n: v for n, v in refused.items() if n in names or not names}
            notes += [found.note] if found.note else []
        else:
            _refuse_unknown(job, names, ())
            loaded = {}
        if guard:
            report(job, set_aside(loaded, guard) | set_aside(space, None), names, notes)
        return _without_extras(loaded, names, namespace)

    with_files = (
        training_states.left_out_of(checkpoint, job.id, pulled.notes) if names else checkpoint
    )
    try:
        with writing_to(into, _ELSEWHERE):
            pulled.files += write_artifacts(
                job, folder, with_files, pieces, into, pulled.notes, request.is_guarded
            )
    except DiskError as error:
        if not names:  # A note may say where a file of the user's has been moved.
            raise DiskError(" ".join([str(error), *pulled.notes, _BY_NAME])) from None
        pulled.notes.append(f"Not all of the job's files are pulled. {error}")
    with _loading(job, folder, with_its_modules=has_own_code or not request.is_guarded):
        has_torch = "torch" in checkpoint.details.get("machine", {"torch": "perhaps"})
        selection = _tensors_needed(load, namespace) if names and has_torch else None
        pulled.variables = load(namespace, pulled.notes, selection=selection)
        stands_for_the_cell = not names or any(map(is_trainable, pulled.variables.values()))
        if request.namespace is not None and stands_for_the_cell and "random" in checkpoint.packs:
            pulled.random = unpacking_into({}).read(pieces, checkpoint.packs["random"])
    return pulled


def _without_extras(
    loaded: dict[str, Any], names: Sequence[str], namespace: dict[str, Any]
) -> dict[str, Any]:
    """Drop module attributes, and optimizers that came along unasked and replace nothing.

    What only those had tied to the names goes too, such as a trainer's data.
    The kernel also keeps its own `tqdm` and `display`.
    """
    kept = {
        name: value
        for name, value in loaded.items()
        if ":" not in name
        if name in names or not (is_a_stand_in(value) and name in namespace)
        if not names or name in names or name in namespace or not _holds_an_optimizer(value)
    }
    if not names or len(kept) == len(loaded) or kept.keys() <= set(names):
        return kept
    trial = Packing(namespace, lenient=True, trial=True)
    with contextlib.suppress(UnsaveableError):
        memory = groups.memory_of({name: Packer(trial).add(kept[name]) for name in kept})
        sharing = {
            n for group in groups.groups_of(memory) if set(names) & set(group) for n in group
        }
        return {name: value for name, value in kept.items() if name in sharing}
    return kept


def _tensors_needed(
    load: Callable[..., dict[str, Any]], namespace: dict[str, Any]
) -> Selection | None:
    """Find by a trial load which tensors the named variables need. None if all must be loaded."""
    selection = Selection()
    trial = dict(namespace)
    try:
        values = load(trial, [], selection=selection, on_host=True)
        values.update({name: trial[name] for name in trial.keys() - namespace.keys()})
        return selection if selection.add_those_of(values, trial) else None
    except DamagedError:
        raise
    except Exception:  # A `__setstate__` may check its numbers. Any other fault comes up again.
        return None


def _holds_an_optimizer(value: Any) -> bool:
    torch = sys.modules.get("torch")
    return bool(torch) and any(is_a(part, torch.optim.Optimizer) for part in near(value, 10_000))  # type: ignore[union-attr]


def _refuse_unknown(job: JobRecord, names: Sequence[str], known: Collection[str]) -> None:
    for name in names:
        if name not in known:
            raise PreemptError(
                f"Job {job.name} has no variable `{name}`.{did_you_mean(name, known)}"
            )


def _names_to_load(
    job: JobRecord, final: Checkpoint, names: Sequence[str], notes: list[str]
) -> Sequence[str]:
    known = [name for name in results.names_in(final) if ":" not in name]
    incomplete: dict[str, str] = final.details.get("incomplete", {})
    for name in names:
        if name in incomplete and name not in known:
            raise PreemptError(f"`{name}` could not be saved: {incomplete[name]}.")
    _refuse_unknown(job, names, known)
    along = _sharing_memory_with(final, names)
    notes += [
        f"`{n}` is not whole: {why}." for n, why in incomplete.items() if n in along or not names
    ]
    changes = final.details.get("changed", ())
    return names or [name for name in changes if name in known and not name.startswith("_")]


def _sharing_memory_with(final: Checkpoint, names: Sequence[str]) -> set[str]:
    groups = [g for g in final.details.get("groups", {}).values() if set(g) & set(names)]
    return {name for group in groups for name in group}


def _chosen_variables(
    job: JobRecord,
    folder: JobFolder,
    found: CheckpointVariables,
    names: Sequence[str],
    unpacking: Unpacking,
) -> dict[str, Any]:
    """The named or changed variables of an unfinished job, with those that share their memory.

    What their functions read is added to the namespace.
    """
    variables = {name: value for name, value in found.variables.items() if ":" not in name}
    _refuse_unknown(job, names, variables)
    details = results.pack(
        variables,
        Packing(unpacking.namespace, trial=True),
        folder.bundle.manifest().fingerprints,
        {},
    )[1]
    changes = [
        name
        for name in details["changed"]
        if not (name.startswith("_") or isinstance(variables[name], ModuleType | Missing))
    ]
    wanted = set(names or found.current or changes)
    for key, group in details["groups"].items():
        # What holds a library's model is from before its loop, and would only mislead.
        wanted.update(group if wanted.intersection(group) and not found.current else ())
        for name in details["needs"][key]:
            unpacking.namespace.setdefault(name, variables[name])
    return {name: value for name, value in variables.items() if name in wanted}


@contextlib.contextmanager
def _loading(job: JobRecord, folder: JobFolder, with_its_modules: bool) -> Iterator[None]:
    search = [
        os.path.join(folder.bundle.files, path) for _, path in folder.bundle.manifest().sys_path
    ]
    added = [path for path in search if path not in sys.path and with_its_modules]
    sys.path += added  # The job's own modules, in case they are not beside this notebook.
    try:
        yield
    except (PreemptError, FileNotFoundError):
        raise
    except Exception as error:  # Unpickling runs the code of any library.
        raise PreemptError(
            f"Cannot load the results of job {job.name} here: {type(error).__name__}: {error}. "
            "Use an environment with the job's libraries, or pull other variables by name."
        ) from None
    finally:
        sys.path[:] = [path for path in sys.path if path not in added]


def pull_into(
    recording: recorder.Recorder,
    store: Store,
    job_id: str,
    names: Sequence[str],
    trust: bool = False,
) -> Pulled:
    """Pull variables into the kernel's namespace, and note that in the kernel's history."""
    pulled = pull(store, job_id, names, recording.shell.user_ns, Path.cwd(), trust)
    recording.shell.user_ns.update(pulled.variables)
    values = tuple(name for name, value in pulled.variables.items() if not is_a(value, ModuleType))
    entry = recorder.Cell(recording.number, "", pulled=values)
    entry.pulling = recording.torch.pulled(recording.shell.user_ns, values)
    if states := states_to_go_on_from(pulled.random, store.folder(job_id).bundle):
        recording.take_random_states(states)
        entry.took_random_states = True
    recording.add(entry)
    return pulled


def write_variables(pulled: Pulled, folder: Path) -> list[Path]:
    """Write one pickle for each variable, and return the paths.

    Each includes its notebook classes.
    """
    written = []
    for name, value in pulled.variables.items():
        try:
            data = cloudpickle.dumps(value)
        except Exception as error:  # A user's `__getstate__` can raise anything.
            pulled.notes.append(
                f"`{name}` cannot be written as a file ({error}). Pull it in a notebook."
            )
            continue
        path = inside(folder, f"{name}.pkl")
        with writing_to(folder, _ELSEWHERE):
            folder.mkdir(parents=True, exist_ok=True)
            with replacing(path) as file:
                file.write(data)
        written.append(path)
    return written
