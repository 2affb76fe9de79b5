"""Works out on which device a job's tensors belong, for the worker and for `--dry-run`."""

from __future__ import annotations

import sys
from collections.abc import Iterable
from typing import Any

from ..formats.bundle import BundleManifest
from ..runner.devices.parts import is_a
from ..runner.state import device_names
from ..runner.system import machine
from .contents import Contents
from .dataflow.effects import Analysis
from .dataflow.rebuilding import RebuildPlan
from .dataflow.slicing import may_draw
from .kernel.history import END, Statement
from .plain_values import is_plain


def _held(contents: Contents, name: str, kind: Any) -> list[Any]:
    packer = contents.values.inspect(name, contents.transfer.replayed).packer
    return packer.objects_of(lambda own: issubclass(own, kind))


def _trained_in(contents: Contents, name: str) -> list[Any]:
    torch = sys.modules["torch"]
    tensors = _held(contents, name, torch.Tensor)
    return [t for t in tensors if is_a(t, torch.nn.Parameter) or (t.requires_grad and t.is_leaf)]


def seen_places(contents: Contents, group: Iterable[str]) -> list[tuple[Any, str]]:
    """The parameters in a group, with their device, that were placed by a statement not replayed."""
    plan = contents.transfer.rebuild
    if not plan or "torch" not in sys.modules:
        return []
    found = {}
    repeated = {id(s.run.seen) for s in plan.slice.statements if s.run}
    for tensor in (tensor for name in group for tensor in _trained_in(contents, name)):
        where, statement = contents.history.torch.place_of(tensor) or (None, None)
        if where == device_names.HOST or (where and id(statement) not in repeated):
            found[id(tensor)] = tensor, where
    return list(found.values())


def facts_for(plan: RebuildPlan) -> dict[str, Any]:
    """By pack: what a rebuild is told of each merge, of each training's inputs, and of the folder."""
    packs: dict[str, Any] = {f"handover {at}": s.handover for at, s in plan.handovers.steps.items()}
    packs.update({f"newer entries {at}": newer for at, newer in plan.newer_entries.items()})
    packs.update({f"writes {at}": writes for at, writes in plan.writes.items()})
    for training, inputs in plan.inputs_of.items():
        packs[f"inputs {training.index}"] = plan.handovers.outlines_before(training, inputs)
    return packs


def describe_rebuild(
    manifest: BundleManifest, contents: Contents, analysis: Analysis, changed_by_the_cell: set[str]
) -> None:
    """Put into the manifest what a worker with other hardware needs to check its rebuilt values."""
    transfer = contents.transfer
    variables = contents.values.variables
    if not (plan := transfer.rebuild):
        return
    manifest.made_by = {name: _places(made) for name, made in plan.made_by.items()}
    needed = (plan.made_by.get(name, ()) for name in transfer.main.made)
    manifest.essential = _places(transfer.main.statements.union(*needed))
    manifest.unobserved = _places(
        s for s in plan.slice.statements if not (s.run and s.run.random_after) and may_draw(s)
    )
    manifest.of_the_machine = sorted(
        name
        for name, probes in transfer.depends_on.items()
        if is_plain(variables.get(name))
        and name not in changed_by_the_cell | plan.with_the_kernels_numbers
        if not any(map(machine.is_about_devices, probes))
    )
    if sys.modules.get("torch"):
        _describe_models(manifest, contents, analysis, plan)


def _places(statements: Iterable[Statement]) -> list[str]:
    return sorted({statement.place for statement in statements})


def _describe_models(
    manifest: BundleManifest, contents: Contents, analysis: Analysis, plan: RebuildPlan
) -> None:
    """Note each optimizer's model, and the `.cuda()` calls that a rebuild leaves out."""
    torch = sys.modules["torch"]
    variables = contents.values.variables
    manifest.on_the_cpu = not (torch.cuda.is_available() or torch.backends.mps.is_available())
    trained = {
        n: set(map(id, _trained_in(contents, n)))
        for n in sorted(plan.slice.made & variables.keys())
    }
    models = [n for n in trained if is_a(variables[n], (torch.nn.Module, torch.Tensor))]
    for name, held in trained.items():
        binder = contents.history.binder(name)
        model = next((model for model in models if trained[model] & held), None)
        if binder and model and is_a(variables[name], torch.optim.Optimizer):
            manifest.optimizers[name] = [model, binder.place]
    for statement, changed in plan.slice.left_out.items():
        if analysis.of(statement).moves_to_cuda:
            manifest.unseen_moves.update(
                dict.fromkeys(changed.intersection(models), statement.place)
            )


def graph_nodes() -> int:
    """How many nodes autograd has made in this kernel."""
    if not hasattr(getattr(sys.modules.get("torch"), "autograd", None), "_get_sequence_nr"):
        return 0
    return int(sys.modules["torch"].autograd._get_sequence_nr())


def scalers_made_in_training(contents: Contents) -> list[str]:
    """Warn of a gradient scaler that no statement of the rebuild makes, and that so stays off."""
    torch, plan = sys.modules.get("torch"), contents.transfer.rebuild
    if not (torch and plan) or torch.cuda.is_available():
        return []
    scaler = getattr(torch.amp, "GradScaler", torch.cuda.amp.GradScaler)  # It moved in torch 2.3.
    return [
        f"`{name}` is made inside the training in {binder.place}, which is not repeated. So its "
        "GradScaler stays switched off, as it is with no GPU. Make it in a statement of its own."
        for name in sorted(contents.needed & contents.values.variables.keys())
        if (binder := contents.history.binder(name)) in plan.slice.left_out
        if not all(s.is_enabled() for s in _held(contents, name, scaler))
        if not binder.cell.pulled
    ]


def notes(contents: Contents, analysis: Analysis) -> dict[str, str]:
    """For `--dry-run`: where each variable with tensors will be on a worker that has a GPU."""
    torch = sys.modules.get("torch")
    transfer = contents.transfer
    found = {}
    for name in contents.needed & contents.values.variables.keys() if torch else ():
        tensors = _held(contents, name, torch.Tensor)  # type: ignore[union-attr]
        depends = any(map(machine.is_about_devices, transfer.depends_on.get(name, ())))
        if contents.values.inspect(name, transfer.replayed).noted("on a device"):
            found[name] = "on the GPU"
        elif depends and tensors:
            found[name] = _where_it_goes(contents, analysis, name, tensors)
        elif _trained_in(contents, name):
            found[name] = "on the CPU, unless the cell moves it"
    return found


def _where_it_goes(contents: Contents, analysis: Analysis, name: str, tensors: list[Any]) -> str:
    history = contents.history
    plan = contents.transfer.rebuild
    assert plan
    places = [place for place in map(history.torch.place_of, tensors) if place]
    statement: Statement | None = None
    if places:
        statement = next(
            (s for s in history.statements if s.run and s.run.seen is places[0][1]), None
        )
    if statement and places[0][0] == device_names.HOST:
        return f"on the CPU, where {statement.place} puts it"
    numbers = ", with the kernel's numbers" if name in plan.with_the_kernels_numbers else ""
    if statement:
        trained = _trained_in(contents, name)
        share = "on" if all(map(history.torch.place_of, trained)) else "partly on"
        asked = " ".join(contents.transfer.depends_on.get(name, ()))
        if "device_count" in asked:
            return f"{share} the GPU if {statement.place} puts it there{numbers}"
        return f"{share} the GPU, where {statement.place} puts it{numbers}"
    binder = history.binder(name)
    changers = analysis.changers(name, binder.index if binder else 0, END)
    repeated = [s for s in changers if s in plan.slice.statements and analysis.of(s).probes]
    if repeated:
        return f"on the GPU if {repeated[-1].place} puts it there{numbers}"
    is_a_model = is_a(contents.values.variables[name], sys.modules["torch"].nn.Module)
    if is_a_model and not any(setting.startswith("set_default_") for setting in plan.sets):
        return f"on the CPU, unless the cell or a library moves it{numbers}"
    return f"on the device of the tensors that it belongs with{numbers}"
